#include "dist_autograd/optimizer.h"

#include <isograd/dist_autograd.h>

#include <algorithm>

#include "dist_autograd/accumulation.h"
#include "dist_autograd/contexts.h"
#include "dist_autograd/optimizer_spec.h"
#include "rpc/start.h"
#include "trace/span.h"

namespace isograd {
namespace {

using OptimizerPtr = std::shared_ptr<torch::optim::Optimizer>;
using Parameters = std::vector<rpc::RRef<at::Tensor>>;

constexpr const char* kMake = "isograd.make_optimizer";
constexpr const char* kStep = "isograd.step";

/// Waits for all, even after one has failed, so that none is still running on return.
template <typename T>
void await_all(const std::vector<rpc::Future<T>>& futures) {
  std::exception_ptr first;
  for (const rpc::Future<T>& future : futures) {
    try {
      future.wait();
    } catch (...) {
      first = first ? first : std::current_exception();
    }
  }
  if (first) {
    std::rethrow_exception(first);
  }
}

}  // namespace

namespace dist_autograd {

void check_context(std::int64_t context_id) {
  Contexts::of(*rpc::current_agent()).get(context_id);
}

void step_with_gradients(std::int64_t context_id, std::vector<at::Tensor> parameters,
                         c10::function_ref<void()> step) {
  static std::mutex turn;
  rpc::ThreadPool::release_permit();
  const auto local_context = Contexts::of(*rpc::current_agent()).find(context_id);
  const Gradients gradients = local_context ? local_context->gradients() : Gradients();
  const InPlaceOfGrad stand_ins(std::move(parameters), gradients);
  const std::scoped_lock lock(turn);
  const Span span(Activity::Update, "update");
  step();
}

void define_optimizer(rpc::Agent& agent) {
  agent.define(kMake, [](int /*from*/, const std::string& kind, const Fields& settings,
                         const Parameters& parameters) {
    return rpc::RRef(OptimizerPtr(make_optimizer(
        {kind, settings}, c10::fmap(parameters, [](const auto& p) { return p.local_value(); }))));
  });
  agent.define(kStep, [](int /*from*/, const rpc::RRef<OptimizerPtr>& remote, std::int64_t id) {
    const OptimizerPtr optimizer = remote.local_value();
    step_with_gradients(id, optimizer->param_groups().front().params(), [&] { optimizer->step(); });
  });
}

}  // namespace dist_autograd

DistributedOptimizer::DistributedOptimizer(const Parameters& parameters,
                                           const torch::optim::OptimizerOptions& options) {
  if (parameters.empty()) {
    throw UsageError("DistributedOptimizer got no parameters.");
  }
  const OptimizerSpec spec = optimizer_spec_of(options);
  std::map<int, Parameters> shares;
  for (const auto& parameter : parameters) {
    shares[parameter.owner().id].push_back(parameter);
  }
  for (const auto& [owner, share] : shares) {
    optimizers_.push_back(
        rpc::rpc_sync<rpc::RRef<OptimizerPtr>>(owner, kMake, spec.kind, spec.settings, share));
  }
}

void DistributedOptimizer::step(std::int64_t context_id) const {
  dist_autograd::check_context(context_id);
  await_all(c10::fmap(optimizers_, [&](const rpc::RRef<OptimizerPtr>& optimizer) {
    return rpc::rpc_async(optimizer.owner(), kStep, optimizer, context_id);
  }));
}

}  // namespace isograd
