// The worker that calls `backward` leads the pass: it has the others explore, and then run.

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <isograd/dist_autograd.h>

#include "dist_autograd/contexts.h"
#include "dist_autograd/pass.h"
#include "rpc/start.h"

namespace isograd::dist_autograd {
namespace {

using rpc::detail::Convert;

constexpr const char* kExplore = "isograd.explore";
constexpr const char* kRun = "isograd.backward";
constexpr const char* kAbort = "isograd.abort";

class Leader : public std::enable_shared_from_this<Leader> {
 public:
  Leader(rpc::Agent& agent, std::int64_t context, std::shared_ptr<Pass> pass)
      : agent_(agent), context_(context), pass_(std::move(pass)) {}

  void explore(std::vector<Source> frontier) {
    while (!frontier.empty()) {
      std::map<int, std::vector<Source>> shares;
      for (const Source& source : std::exchange(frontier, {})) {
        shares[std::get<0>(source)].push_back(source);
      }
      std::vector<rpc::FuturePtr> answers;
      const auto add = [&](const std::vector<Source>& found) {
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
          add(Convert::from_value<std::vector<Source>>(agent_.call(request, arguments)));
        } else {
          answers.push_back(agent_.start(request, arguments));
        }
      }
      for (const rpc::FuturePtr& answer : answers) {
        add(Convert::from_value<std::vector<Source>>(rpc::detail::await(*answer)));
      }
    }
  }

  /// Each future ends after any failure of its worker has been passed on.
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

  /// Thread-safe once exploring has ended.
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
  const std::shared_ptr<Pass> pass_;
  std::set<int> others_;
  std::atomic<bool> has_failed_{false};
};

}  // namespace

void define_backward(rpc::Agent& agent, Contexts& contexts) {
  const auto find = [&contexts](std::int64_t context, std::uint64_t id) {
    const std::shared_ptr<Record> record = contexts.find(context);
    return std::pair(record, record ? record->pass(id) : nullptr);
  };
  const auto aborted = [] { return StepAbortedError("The backward pass has failed elsewhere."); };

  agent.define(kExplore, [&agent, &contexts](int /*leader*/, std::int64_t context, std::uint64_t id,
                                             const std::vector<Source>& sent) {
    return contexts.get(context)->join_pass(agent, id)->explore(sent);
  });
  agent.define(kRun, [=](int /*leader*/, std::int64_t context, std::uint64_t id, bool retain) {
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
  agent.define(kAbort, [=](int /*leader*/, std::int64_t context, std::uint64_t id) {
    if (const auto [record, pass] = find(context, id); pass) {
      pass->abort(std::make_exception_ptr(aborted()));
      record->end_pass(id);
    }
  });
}

void backward(std::int64_t context_id, const std::vector<at::Tensor>& roots,
              const BackwardOptions& options) {
  if (roots.empty()) {
    throw UsageError("The backward pass has no roots. Give it the loss.");
  }
  const auto agent = rpc::current_agent();
  const std::shared_ptr<Record> record = Contexts::of(*agent).get(context_id);
  const std::shared_ptr<Pass> pass = record->join_pass(*agent, rpc::unique_id(agent->self()));
  const auto end = c10::make_scope_exit([&] { record->end_pass(pass->id()); });
  // The calls below are in the context, so that every worker with gradients keeps it for this one.
  const rpc::ObserverScope scope(record);
  const c10::AutoGradMode grad_mode(true);

  const auto leader = std::make_shared<Leader>(*agent, context_id, pass);
  std::vector<rpc::FuturePtr> runs;
  try {
    leader->explore(pass->explore_roots(roots));
    runs = leader->start_the_others(options.retain_graph);
  } catch (...) {
    leader->fail(std::current_exception());
  }
  try {
    pass->run(options.retain_graph);
  } catch (...) {
    leader->fail(std::current_exception());
  }
  for (const rpc::FuturePtr& run : runs) {
    rpc::detail::await(*run);
  }
  pass->check();
}

}  // namespace isograd::dist_autograd
