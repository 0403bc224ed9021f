#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "gradients/bucket.h"

namespace isograd {

/// Moves gradients between the parameters' `.grad` and their buckets. Local.
class GradientStore {
 public:
  enum class Storage : std::uint8_t { BucketViews, Copies };

  /// Starts with no buckets.
  GradientStore(std::vector<at::Tensor> parameters, const Channel& channel, Storage storage);

  /// Buckets that the old plan had too keep their memory.
  void replan(const Plan& plan);
  [[nodiscard]] std::vector<Bucket>& buckets() { return buckets_; }
  [[nodiscard]] std::optional<std::size_t> bucket_of(std::size_t parameter) const;

  /// Gives new memory to each bucket with a cleared gradient that user code still holds.
  void protect_held_gradients();
  /// Says that autograd has just made the parameter's gradient, so nobody relies on its identity.
  void note_created(std::size_t parameter);
  /// Makes the gradient a view of its bucket, if it has one and that cannot be noticed.
  void move_in(std::size_t parameter);
  /// Puts the gradient in its slot, or zeros if there is none. The parameter must have a bucket.
  void pack(std::size_t parameter);
  /// Makes the slot's values the gradient.
  void unpack(std::size_t parameter);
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

  const Channel& channel_;
  Storage storage_;
  std::vector<Entry> entries_;
  std::vector<Bucket> buckets_;
};

}  // namespace isograd
