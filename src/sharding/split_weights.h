#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "comm/split.h"

namespace isograd {

class Channel;

/// A parameter whose values are divided among ranks. It cannot be read while it is released.
class SplitWeights {
 public:
  /// Null for an ordinary tensor.
  static SplitWeights* of(const at::Tensor& parameter);

  /// Over the ranks of `channel`.
  [[nodiscard]] const Split& split() const;
  [[nodiscard]] const std::shared_ptr<Channel>& channel() const;
  /// This rank's range: flat, of the parameter's dtype and on its device.
  [[nodiscard]] const at::Tensor& own() const;
  /// Local. The same, for a caller that will write to it. Throws a `UsageError` if the parameter
  /// is gathered.
  const at::Tensor& own_to_write();
};

}  // namespace isograd
