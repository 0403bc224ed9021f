#include <chrono>
#include <exception>
#include <string>

#include "checks.h"

namespace release {
namespace {

namespace rpc = isograd::rpc;
namespace dist_autograd = isograd::dist_autograd;

void register_functions() {
  rpc::register_function("scale", [](const at::Tensor& x, double factor) { return x * factor; });
  rpc::register_function("name", [] { return rpc::get_worker_info().name; });
  rpc::register_function("throw", [] { throw std::out_of_range("on purpose"); });
  rpc::register_function("weight", [] { return inputs_of(0).requires_grad_(); });
  rpc::register_function("total", [](const rpc::RRef<at::Tensor>& x) { return x.to_here().sum(); });
  rpc::register_function("later", [](int value) {
    rpc::Future<int> answer;
    answer.set_result(value + 1);
    return answer;
  });
}

void check_remote_calls(const rpc::WorkerInfo& peer) {
  const at::Tensor x = inputs_of(1);
  expect_close(rpc::rpc_sync<at::Tensor>(peer.name, "scale", x, 2.0), 2 * x);
  expect(rpc::rpc_sync<std::string>(peer, "name") == peer.name);
  expect(rpc::rpc_sync<std::string>("worker0", "name") == "worker0");
  expect(rpc::rpc_sync<int>(rpc::To(peer.id, rpc::kNoTimeout), "later", 4) == 5);

  const rpc::Timeout minute = std::chrono::minutes(1);
  const rpc::Future<int> future = rpc::rpc_async<int>({peer.name, minute}, "later", 1);
  expect(future.then([](const rpc::Future<int>& done) { return 10 * done.wait(); }).wait() == 20);
  expect(future.done());
  const rpc::Future<> failed;
  expect(!failed.done());
  failed.set_exception(std::make_exception_ptr(std::range_error("on purpose")));
  expect_throws<std::range_error>([&] { failed.wait(); });

  const rpc::RRef<at::Tensor> there = rpc::remote<at::Tensor>(peer, "scale", x, 3.0);
  expect(there.owner() == peer && !there.is_owner());
  expect_close(there.to_here(minute), 3 * x);
  const rpc::RRef<at::Tensor> here(x);
  expect(here.is_owner() && here.local_value().is_same(x));
  expect_close(rpc::rpc_sync<at::Tensor>(peer, "total", here), x.sum());

  bool thrown = false;
  try {
    rpc::rpc_sync(peer, "throw");
  } catch (const rpc::RemoteError& error) {
    thrown = true;
    expect(error.worker() == peer.name && error.type() == "std::out_of_range");
    expect(error.text() == "on purpose");
  }
  expect(thrown);
}

void check_remote_gradients(const rpc::WorkerInfo& peer) {
  const rpc::RRef<at::Tensor> weight = rpc::remote<at::Tensor>(peer, "weight");
  const isograd::DistributedOptimizer optimizer({weight}, torch::optim::SGDOptions(0.25));
  const at::Tensor x = inputs_of(1).requires_grad_();
  {
    const dist_autograd::Context context;
    const at::Tensor loss =
        (rpc::rpc_sync<at::Tensor>(peer, "scale", x, 3.0) * weight.to_here()).sum();
    dist_autograd::backward(context.id(), {loss},
                            dist_autograd::BackwardOptions{.retain_graph = true});
    dist_autograd::backward(context.id(), {loss});
    expect_close(dist_autograd::get_gradients(context.id()).at(x), 6 * inputs_of(0));
    optimizer.step(context.id());
  }
  expect_close(weight.to_here(), inputs_of(0) - 0.25 * 6 * x);
}

}  // namespace

void check_rpc(const isograd::Group& world) {
  register_functions();
  const int next = (world.rank() + 1) % kRanks;
  const std::string name = "worker" + std::to_string(world.rank());
  const std::string peer_name = "worker" + std::to_string(next);
  const at::Device cpu(at::kCPU);
  rpc::init_rpc(name, world,
                rpc::Options{.num_worker_threads = 2,
                             .rpc_timeout = std::chrono::minutes(2),
                             .device_maps = {{peer_name, {{cpu, cpu}}}}});
  const rpc::WorkerInfo peer = rpc::get_worker_info(peer_name);
  expect(peer.id == next && rpc::get_worker_info().name == name);
  check_remote_calls(peer);
  check_remote_gradients(peer);
  rpc::shutdown(rpc::ShutdownOptions{.graceful = true, .timeout = std::chrono::minutes(2)});

  rpc::init_rpc(name, world);
  expect(rpc::rpc_sync<std::string>(next, "name") == peer_name);
  rpc::shutdown();
}

}  // namespace release
