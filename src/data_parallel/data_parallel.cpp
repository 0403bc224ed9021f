#include <isograd/data_parallel.h>
#include <isograd/error.h>

#include "data_parallel/modules.h"
#include "gradients/reducer.h"
#include "sharding/sharded_model.h"
#include "sharding/torch_optimizer.h"

namespace isograd {

struct DataParallel::Subject {
  std::unique_ptr<Model> model;
  /// Null for TorchScript, whose modules cannot be called through `gathered`.
  const torch::nn::Module* root = nullptr;
};

DataParallel::NoSync::NoSync(const std::shared_ptr<Reducer>& reducer)
    : reducer_(reducer), previous_(reducer->set_sync(false)) {}

DataParallel::NoSync::~NoSync() {
  if (const auto reducer = reducer_.lock()) {
    reducer->set_sync(previous_);
  }
}

DataParallel::DataParallel(const std::shared_ptr<torch::nn::Module>& model,
                           const Recipients& recipients, const DataParallelOptions& options)
    : DataParallel(Subject{model_of(model), model.get()}, recipients, options) {}

DataParallel::DataParallel(const torch::jit::Module& model, const Recipients& recipients,
                           const DataParallelOptions& options)
    : DataParallel(Subject{model_of(model)}, recipients, options) {}

DataParallel::DataParallel(Subject subject, const Recipients& recipients,
                           const DataParallelOptions& options) {
  ReducerOptions all{options, /*share_initial_parameters=*/true,
                     /*share_initial_buffers=*/options.broadcast_buffers};
  all.shard_parameters.clear();
  if (const std::optional<Group>& group = recipients.group_) {
    if (!options.shard_parameters.empty()) {
      throw UsageError("shard_parameters needs a ShardedOptimizer. Pass it in place of the group.");
    }
    if (options.replicate_group) {
      throw UsageError("replicate_group needs a ShardedOptimizer. Pass it in place of the group.");
    }
    if (options.param_dtype) {
      throw UsageError(
          "param_dtype needs sharded parameters. Pass a ShardedOptimizer in place of the group, "
          "and list the model in shard_parameters.");
    }
    reducer_ = Reducer::create(
        std::move(subject.model), [group = *group] { return Internals::comm(group); }, all);
    reducer_->connect();
    return;
  }
  std::vector<std::shared_ptr<ShardedOptimizerImpl>> impls;
  impls.reserve(recipients.optimizers_.size());
  for (const ShardedOptimizer* optimizer : recipients.optimizers_) {
    impls.push_back(ShardingInternals::impl(*optimizer));
  }
  reducer_ = shard_model(std::move(subject.model), impls,
                         locate(subject.root, options.shard_parameters), all);
}

const std::shared_ptr<Reducer>& DataParallel::reducer() const {
  if (!reducer_) {
    throw UsageError("This DataParallel has been moved from.");
  }
  return reducer_;
}

DataParallel::NoSync DataParallel::no_sync() {
  return NoSync(reducer());
}

void DataParallel::count_samples(std::int64_t count) {
  reducer()->count_samples(count);
}

at::Tensor DataParallel::track(const at::Tensor& loss) {
  return reducer()->track_loss(loss);
}

void DataParallel::join(const std::function<void()>& update) {
  for (Shadowed round = reducer()->shadow(); round != Shadowed::Nothing;
       round = reducer()->shadow()) {
    if (round == Shadowed::Step) {
      update();
    }
  }
}

}  // namespace isograd
