#pragma once

#include <isograd/group.h>

#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

namespace torch::nn {
class Module;
template <typename Contained>
class ModuleHolder;
}  // namespace torch::nn

namespace torch::jit {
struct Module;
}  // namespace torch::jit

namespace isograd {

class Reducer;
class ShardedOptimizer;

struct DataParallelOptions {
  /// Gradients travel in buckets of about this size. The result does not depend on it.
  std::int64_t bucket_bytes = std::int64_t{25} << 20;
  /// Whether buffers, such as BatchNorm's statistics, take rank 0's values at the start and
  /// after each step.
  bool broadcast_buffers = true;
  /// Whether gradients live in their buckets, which saves a copy and half of their memory.
  bool gradient_as_bucket_view = true;
  /// Whether buckets leave while backward still runs. By default they do on accelerators,
  /// between hosts, and within a host that has a core to spare for each rank.
  std::optional<bool> overlap;
  /// With a `ShardedOptimizer`: the submodules whose parameters are sharded too. Every rank must
  /// call them in the same order, through `gathered`.
  std::vector<std::shared_ptr<torch::nn::Module>> shard_parameters;
  /// Whether weights that come to differ between ranks are a `MismatchError`, within 100 steps.
  /// Turn it off for a method that lets them differ on purpose.
  bool check_drift = true;
  /// Whether the first gradient that is not finite gets a warning, which names its rank.
  bool check_finite = true;
};

/// Averages a model's gradients over a group for as long as this object lives.
///
/// Call the model as usual. When `backward()` returns, each gradient is the sum of what the ranks
/// accumulated, divided by their number. Every rank must run the same number of backward passes
/// outside `no_sync`, or call `join`. Use one thread at a time.
///
/// Parameters may be on the CPU and on one device. On an accelerator any streams may be used, and
/// the gradients are ready for the stream that is current when `backward()` is called.
class DataParallel {
 public:
  /// While one of these lives, backward passes accumulate gradients and send nothing.
  class [[nodiscard]] NoSync {
   public:
    NoSync(const NoSync&) = delete;
    NoSync& operator=(const NoSync&) = delete;
    ~NoSync();

   private:
    friend class DataParallel;
    explicit NoSync(const std::shared_ptr<Reducer>& reducer);

    std::weak_ptr<Reducer> reducer_;
    bool previous_;
  };

  /// Who gets the gradients: all ranks of a group, or the owners that sharded optimizers have given
  /// their parameters. Those optimizers have one group, and any other parameter's gradient is
  /// whole.
  class Recipients {
   public:
    // NOLINTBEGIN(google-explicit-constructor)
    Recipients(const Group& group) : group_(group) {}
    template <std::same_as<ShardedOptimizer>... More>
    Recipients(ShardedOptimizer& optimizer, More&... more) : optimizers_{&optimizer, &more...} {}
    // NOLINTEND(google-explicit-constructor)

   private:
    friend class DataParallel;

    std::optional<Group> group_;
    std::vector<ShardedOptimizer*> optimizers_;
  };

  /// Collective. Checks that all ranks have the same model and options, and gives them rank 0's
  /// parameters and, with `broadcast_buffers`, its buffers.
  DataParallel(const std::shared_ptr<torch::nn::Module>& model, const Recipients& recipients,
               const DataParallelOptions& options = {});
  DataParallel(const torch::jit::Module& model, const Recipients& recipients,
               const DataParallelOptions& options = {});
  template <typename Contained>
  DataParallel(const torch::nn::ModuleHolder<Contained>& model, const Recipients& recipients,
               const DataParallelOptions& options = {})
      : DataParallel(std::shared_ptr<torch::nn::Module>(model.ptr()), recipients, options) {}

  DataParallel(DataParallel&&) noexcept = default;
  DataParallel& operator=(DataParallel&&) noexcept = default;
  /// Local. The model keeps its gradients and becomes an ordinary model again, except that sharded
  /// parameters stay so.
  ~DataParallel() = default;

  /// Local. What counts is whether the guard lives when `backward()` is called.
  NoSync no_sync();

  /// Local. Says that the coming backward's loss is a sum over `count` items. The gradient is then
  /// divided by the total count, over all ranks and all backward passes since it was cleared,
  /// instead of by the number of ranks. Call it before each such pass, on every rank.
  void count_samples(std::int64_t count);

  /// Local. Returns a tensor to call `backward()` on in place of `loss`. This rank then takes part
  /// in the step even if the loss depends on no parameter, or if backward throws before it reaches
  /// one.
  [[nodiscard]] at::Tensor track(const at::Tensor& loss);

  /// Collective. Call it when this rank has run out of batches; it returns when all ranks have.
  /// Until then it takes part in the others' steps with gradients of zero, and calls `update` after
  /// each, which should do what the training loop does after `backward()`.
  void join(const std::function<void()>& update);

 private:
  struct Subject;

  DataParallel(Subject subject, const Recipients& recipients, const DataParallelOptions& options);
  [[nodiscard]] const std::shared_ptr<Reducer>& reducer() const;

  std::shared_ptr<Reducer> reducer_;
};

}  // namespace isograd
