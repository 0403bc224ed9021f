#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "device/streams.h"
#include "device/tensors.h"
#include "gradients/bucket.h"

namespace isograd {

/// Moves gradients between the parameters' `.grad` and their buckets. Local.
///
/// It works on the current stream, which `acquire` puts behind the others that had a part in the
/// step.
class GradientStore {
 public:
  enum class Storage : std::uint8_t { BucketViews, Copies };
  /// Chooses parameters by their index.
  using Filter = c10::function_ref<bool(std::size_t)>;

  /// Starts with no buckets.
  GradientStore(std::vector<at::Tensor> parameters, const Communicator& comm, Storage storage);

  /// Buckets that the old plan had too keep their memory.
  void replan(const Plan& plan);
  [[nodiscard]] std::vector<Bucket>& buckets() { return buckets_; }
  [[nodiscard]] std::optional<std::size_t> bucket_of(std::size_t parameter) const;

  /// Gives new memory to each bucket with a cleared gradient that user code still holds.
  void protect_held_gradients();
  /// Says that autograd has just made the parameter's gradient, so nobody relies on its identity.
  void note_created(std::size_t parameter);
  /// Says that autograd has added to the gradient, on the current stream.
  void note_stream(std::size_t parameter);
  /// The same, for a gradient that may move into its bucket.
  void note_arrival(std::size_t parameter);
  /// Says that the pass has reached all of the bucket's parameters.
  void note_filled(std::size_t bucket);

  /// Makes the bucket and its parameters' gradients safe to use on the current stream.
  void acquire(std::size_t bucket);
  /// The same for all buckets and gradients.
  void acquire_all();
  /// Says that the current stream, which has acquired all, is the one that the user goes on with.
  void hand_over();

  /// Puts the chosen gradients in their slots. The other slots get zeros, as do those of parameters
  /// with no gradient.
  void pack(std::size_t bucket, Filter chosen);
  /// Makes the slots' values the chosen gradients.
  void unpack(std::size_t bucket, Filter chosen);
  /// A tensor on the parameter's slot.
  at::Tensor slot(std::size_t parameter);
  /// Whether the gradient lives in its slot.
  [[nodiscard]] bool is_resident(std::size_t parameter) const;

 private:
  struct Entry {
    at::Tensor parameter;
    std::optional<std::size_t> bucket;
    std::size_t slot = 0;
    /// Weak, so that its address cannot go to another tensor.
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> created{
        at::Tensor().getIntrusivePtr()};
  };

  /// Makes the gradient a view of its bucket, if it has one and that cannot be noticed.
  void move_in(std::size_t parameter, CopyBatch& copies);
  void record_uses(Bucket& bucket);

  const Communicator& comm_;
  Storage storage_;
  std::vector<Entry> entries_;
  std::vector<Bucket> buckets_;
  /// Set if a parameter is on an accelerator.
  std::optional<StreamSet> streams_;
};

}  // namespace isograd
