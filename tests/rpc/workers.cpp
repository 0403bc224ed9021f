#include "rpc/workers.h"

#include <ATen/TensorOperators.h>

#include <csignal>
#include <thread>

#include "dist_autograd/contexts.h"
#include "rpc/start.h"

namespace isograd::testing {

std::string name_of(int rank) {
  return "w" + std::to_string(rank);
}

void register_basics() {
  rpc::register_function("echo", [](c10::IValue value) { return value; });
  rpc::register_function("add", [](const at::Tensor& a, const at::Tensor& b) { return a + b; });
  rpc::register_function("scale", [](const at::Tensor& x, double factor) { return x * factor; });
  rpc::register_function(
      "sleep", [](int pause) { std::this_thread::sleep_for(std::chrono::milliseconds(pause)); });
  rpc::register_function("die", [] { static_cast<void>(std::raise(SIGKILL)); });
  rpc::register_function("count_live", [] {
    const auto agent = rpc::current_agent();
    return agent->references().count() + dist_autograd::Contexts::of(*agent).count();
  });
}

void run_workers(const Workers& workers, const std::function<void(const Group&)>& body) {
  run_ranks(workers.ranks, [&](const Group& world) {
    register_basics();
    if (workers.prepare) {
      workers.prepare();
    }
    rpc::init_rpc(name_of(world.rank()), world, workers.options);
    body(world);
    rpc::shutdown({.timeout = 200s});
  });
}

void run_caller(const Workers& workers, const std::function<void()>& body) {
  run_workers(workers, [&](const Group& world) {
    if (world.rank() == 0) {
      body();
    }
  });
}

bool eventually(const std::function<bool()>& condition) {
  for (const Deadline deadline(30s); !deadline.passed(); std::this_thread::sleep_for(2ms)) {
    if (condition()) {
      return true;
    }
  }
  return false;
}

bool become_empty(const std::vector<int>& workers) {
  return eventually([&] {
    return std::ranges::all_of(workers,
                               [](int to) { return rpc::rpc_sync<int>(to, "count_live") == 0; });
  });
}

}  // namespace isograd::testing
