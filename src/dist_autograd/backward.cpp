// The calls between workers that make up a backward pass. distributed_pass.h describes the
// protocol.

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <isograd/dist_autograd.h>

#include "dist_autograd/contexts.h"
#include "dist_autograd/distributed_pass.h"
#include "rpc/start.h"

namespace isograd::dist_autograd {
namespace {

using rpc::detail::Convert;

constexpr const char* kExplore = "isograd.explore";
constexpr const char* kRun = "isograd.backward";
constexpr const char* kAbort = "isograd.abort";

/// What the worker that calls `backward` does beyond its own share: it directs the other workers.
class PassInitiator : public std::enable_shared_from_this<PassInitiator> {
 public:
  PassInitiator(rpc::Agent& agent, std::int64_t context, std::shared_ptr<DistributedPass> pass)
      : agent_(agent), context_(context), pass_(std::move(pass)) {}

  /// Asks the senders of the tensors in `frontier` to walk on from them, until no new one is
  /// reached.
  void explore(std::vector<SentTensor> frontier) {
    while (!frontier.empty()) {
      std::map<int, std::vector<SentTensor>> shares;
      for (const SentTensor& sent_tensor : std::exchange(frontier, {})) {
        shares[std::get<0>(sent_tensor)].push_back(sent_tensor);
      }
      std::vector<rpc::FuturePtr> answers;
      const auto add = [&](const std::vector<SentTensor>& found) {
        frontier.insert(frontier.end(), found.begin(), found.end());
      };
      for (const auto& [worker, share] : shares) {
        if (worker == agent_.self()) {
          add(pass_->explore(share));
          continue;
        }
        others_.insert(worker);
        const rpc::CallRequest request{.to = worker, .function = kExplore, .title = "backward"};
        const rpc::Values arguments = Convert::to_values(context_, pass_->id(), share);
        if (worker == shares.rbegin()->first) {
          add(Convert::from_value<std::vector<SentTensor>>(agent_.call(request, arguments)));
        } else {
          answers.push_back(agent_.start(request, arguments));
        }
      }
      for (const rpc::FuturePtr& answer : answers) {
        add(Convert::from_value<std::vector<SentTensor>>(rpc::detail::await(*answer)));
      }
    }
  }

  /// Starts the pass on the other workers. A failure on one is passed on to all before that
  /// worker's future completes.
  std::vector<rpc::FuturePtr> start_the_others(bool retain_graph) {
    std::vector<rpc::FuturePtr> runs;
    runs.reserve(others_.size());
    for (const int worker : others_) {
      runs.push_back(agent_
                         .start({.to = worker, .function = kRun, .title = "backward"},
                                Convert::to_values(context_, pass_->id(), retain_graph))
                         ->then(
                             [self = shared_from_this()](c10::ivalue::Future& run) {
                               if (run.hasError()) {
                                 self->fail(run.exception_ptr());
                               }
                               return c10::IValue();
                             },
                             c10::AnyType::get()));
    }
    return runs;
  }

  /// Aborts the pass on all workers. Thread-safe once `explore` has returned.
  void fail(std::exception_ptr error) {
    pass_->abort(std::move(error));
    if (!has_failed_.exchange(true)) {
      for (const int worker : others_) {
        agent_.notify(worker, kAbort, Convert::to_values(context_, pass_->id()));
      }
    }
  }

 private:
  rpc::Agent& agent_;
  const std::int64_t context_;
  const std::shared_ptr<DistributedPass> pass_;
  std::set<int> others_;
  std::atomic<bool> has_failed_{false};
};

}  // namespace

void define_backward(rpc::Agent& agent, Contexts& contexts) {
  const auto find = [&contexts](std::int64_t context, std::uint64_t id) {
    const std::shared_ptr<LocalContext> local_context = contexts.find(context);
    return std::pair(local_context, local_context ? local_context->pass(id) : nullptr);
  };
  const auto aborted = [] { return StepAbortedError("The backward pass has failed elsewhere."); };

  agent.define(kExplore,
               [&agent, &contexts](int /*initiator*/, std::int64_t context, std::uint64_t id,
                                   const std::vector<SentTensor>& sent) {
                 return contexts.get(context)->join_pass(agent, id)->explore(sent);
               });
  agent.define(kRun, [=](int /*initiator*/, std::int64_t context, std::uint64_t id, bool retain) {
    const auto found = find(context, id);
    if (!found.second) {
      throw aborted();
    }
    const auto end = c10::make_scope_exit([&] { found.first->end_pass(id); });
    found.second->run(retain);
  });
  agent.define(kGradients, [=](int /*from*/, std::int64_t context, std::uint64_t id,
                               std::int64_t sent_at, std::vector<at::Tensor> gradients) {
    if (const auto pass = find(context, id).second) {
      pass->deliver(sent_at, std::move(gradients));
    }
  });
  agent.define(kAbort, [=](int /*initiator*/, std::int64_t context, std::uint64_t id) {
    if (const auto [local_context, pass] = find(context, id); pass) {
      pass->abort(std::make_exception_ptr(aborted()));
      local_context->end_pass(id);
    }
  });
}

void backward(std::int64_t context_id, const std::vector<at::Tensor>& roots,
              const BackwardOptions& options) {
  if (roots.empty()) {
    throw UsageError("The backward pass has no roots. Give it the loss.");
  }
  const auto agent = rpc::current_agent();
  const std::shared_ptr<LocalContext> local_context = Contexts::of(*agent).get(context_id);
  const std::shared_ptr<DistributedPass> pass =
      local_context->join_pass(*agent, rpc::unique_id(agent->self()));
  const auto end = c10::make_scope_exit([&] { local_context->end_pass(pass->id()); });
  // The calls below are made in the context, so that every worker with gradients keeps the context
  // until this worker releases it.
  const rpc::ObserverScope scope(local_context);
  const c10::AutoGradMode grad_mode(true);

  const auto initiator = std::make_shared<PassInitiator>(*agent, context_id, pass);
  std::vector<rpc::FuturePtr> runs;
  try {
    initiator->explore(pass->explore_roots(roots));
    runs = initiator->start_the_others(options.retain_graph);
  } catch (...) {
    initiator->fail(std::current_exception());
  }
  try {
    pass->run(options.retain_graph);
  } catch (...) {
    initiator->fail(std::current_exception());
  }
  for (const rpc::FuturePtr& run : runs) {
    rpc::detail::await(*run);
  }
  pass->check();
}

}  // namespace isograd::dist_autograd
