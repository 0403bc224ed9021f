#pragma once

#include <vector>

#include "compat/tensor.h"
#include "device/batches.h"
#include "gradients/strategy.h"

namespace isograd {

/// Owns the memory of the buckets that are all-reduced, and moves gradients between the parameters'
/// `.grad` and those buckets. A gradient is resident if `.grad` is a view of its slot. Local.
///
/// It works on the current stream, which `acquire` makes wait for the others of the step.
class GradientStore {
 public:
  explicit GradientStore(BucketState& state);

  /// For a new plan, while the gradients still have their old places. A bucket that the old plan
  /// had too keeps its memory.
  void follow_plan();
  [[nodiscard]] Bucket& bucket(std::size_t index) { return buckets_[index]; }

  /// Lets go of the memory of cleared gradients if user code still holds them, or if the pool needs
  /// it back.
  void begin_pass();
  /// Autograd has added to the gradient. If it `is_new`, nobody relies on its identity yet. Besides
  /// `.grad`, autograd still has `passing` tensors on its storage.
  void on_arrival(std::size_t parameter, bool is_new, std::size_t passing);
  void on_bucket_full(std::size_t bucket);

  /// Makes the bucket and its parameters' gradients safe to use on the current stream.
  void acquire(std::size_t bucket);
  /// The same for all buckets and gradients.
  void acquire_all();

  /// Puts the chosen gradients in their slots. The other slots get zeros, as do those of parameters
  /// with no gradient.
  void pack(std::size_t bucket, ParameterFilter chosen);
  /// Makes the slots' values the chosen gradients.
  void unpack(std::size_t bucket, ParameterFilter chosen);
  /// A tensor on the parameter's slot.
  at::Tensor slot(std::size_t parameter);
  [[nodiscard]] bool is_resident(std::size_t parameter) const;

 private:
  /// Makes the gradient resident, if it has a slot and user code cannot notice.
  void move_in(std::size_t parameter, CopyBatch& copies, std::size_t passing = 0);
  void record_streams(Bucket& bucket);

  BucketState& state_;
  bool uses_views_;
  std::vector<Bucket> buckets_;
  /// For each parameter, the gradient that autograd has made in this step, if it has made one.
  std::vector<WeakTensor> created_;
};

}  // namespace isograd
