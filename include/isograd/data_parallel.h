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
  /// Gradients are reduced in buckets of about this size. The result does not depend on it.
  std::int64_t bucket_bytes = std::int64_t{25} << 20;
  /// Whether buffers, such as BatchNorm's statistics, take rank 0's values at the start and
  /// after each step.
  bool broadcast_buffers = true;
  /// Whether each `.grad` is a view of its bucket, which saves a copy and half of the gradients'
  /// memory.
  bool gradient_as_bucket_view = true;
  /// Whether buckets are reduced while backward still runs. By default they are on accelerators,
  /// between hosts, and within a host that has a core to spare for each rank.
  std::optional<bool> overlap;
  /// For sharding level 3 (ZeRO stage 3), with a `ShardedOptimizer`: the submodules whose
  /// parameters are sharded too. Each is gathered as a whole when it is used, like a unit of FSDP.
  /// Every rank must call them in the same order, through `gathered`.
  std::vector<std::shared_ptr<torch::nn::Module>> shard_parameters;
  /// Whether to check that the ranks' weights stay equal. A difference raises a `MismatchError`
  /// within 100 steps. Turn it off for a method that lets them differ on purpose.
  bool check_drift = true;
  /// Whether to warn about the first gradient that is NaN or infinite, naming the rank it came
  /// from.
  bool check_finite = true;
  /// For mixed precision, as in FSDP2: the dtype in which the modules in `shard_parameters` are
  /// gathered and compute. They must hold all floating-point parameters, and their inputs must have
  /// this dtype. The shards keep their own dtype, in which they are updated, edited and saved.
  std::optional<at::ScalarType> param_dtype;
  /// The dtype in which dense floating-point gradients are sent. By default it is `param_dtype`,
  /// or else each parameter's own.
  std::optional<at::ScalarType> reduce_dtype;
  /// For hybrid sharding, with a `ShardedOptimizer`: one rank from each of several groups like the
  /// optimizer's, all with the same rank there. Each of those groups shards a copy of the model,
  /// and the gradients are averaged over all of them.
  std::optional<Group> replicate_group;
};

/// LibTorch's counterpart of DistributedDataParallel. It averages a model's gradients over a group
/// for as long as this object lives.
///
/// Call the model as usual. When `backward()` returns, each gradient is the sum of what the ranks
/// accumulated, divided by their number. Every rank must run the same number of backward passes
/// outside `no_sync`, or call `join`. Use one thread at a time.
///
/// Parameters may be on the CPU and on one device. On an accelerator any streams may be used, and
/// the gradients are ready for the stream that is current when `backward()` is called.
class DataParallel {
 public:
  /// While one of these lives, backward passes accumulate gradients and send none of them.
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

  /// Which ranks receive the reduced gradients. Given a group, all of its ranks receive every
  /// gradient. Given sharded optimizers, each rank receives only the ranges that it updates, which
  /// is sharding level 2 (ZeRO stage 2). Those optimizers must have the same group. A parameter
  /// that none of them updates keeps a whole gradient on every rank.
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

  /// Local. Turns off the reduction for each `backward()` that is called while the returned guard
  /// lives. Where the forward pass ran does not matter.
  NoSync no_sync();

  /// Local. Says that the coming backward's loss is a sum over `count` items. The gradient is then
  /// divided by the total count, over all ranks and all backward passes since it was cleared,
  /// instead of by the number of ranks. Call it before each such pass, on every rank.
  void count_samples(std::int64_t count);

  /// Local. Returns a tensor to call `backward()` on in place of `loss`. This rank then takes part
  /// in the step even if the loss depends on no parameter, or if backward throws before it reaches
  /// one.
  [[nodiscard]] at::Tensor track(const at::Tensor& loss);

  /// Collective. For uneven inputs, like torch's `Join`. Call it when this rank has run out of
  /// batches; it returns when all ranks have. Until then it takes part in the others' steps with
  /// gradients of zero, and calls `update` after each, which should do what the training loop does
  /// after `backward()`.
  void join(const std::function<void()>& update);

 private:
  struct Subject;

  DataParallel(Subject subject, const Recipients& recipients, const DataParallelOptions& options);
  [[nodiscard]] const std::shared_ptr<Reducer>& reducer() const;

  std::shared_ptr<Reducer> reducer_;
};

}  // namespace isograd
