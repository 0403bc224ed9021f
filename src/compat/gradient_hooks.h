#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <vector>

#include "compat/autograd.h"

namespace isograd {

/// Is called before and after autograd accumulates into a parameter's `.grad`. Parameters go by
/// their index.
class GradientListener {
 public:
  virtual ~GradientListener() = default;
  /// `gradient` may be undefined, and is then ignored by autograd.
  virtual void before_gradient(std::size_t parameter, const at::Tensor& gradient) = 0;
  virtual void after_gradient(std::size_t parameter) = 0;
};

/// Hooks on the accumulators of some parameters, frozen ones too, for as long as this lives.
class GradientHooks {
 public:
  GradientHooks(const std::vector<at::Tensor>& parameters, GradientListener& listener);
  GradientHooks(const GradientHooks&) = delete;
  GradientHooks& operator=(const GradientHooks&) = delete;
  ~GradientHooks();

  /// Moves the hooks of each parameter that has a new accumulator, as it does after a change of
  /// dtype or device.
  void refresh();
  /// For parameters that were resized through `.data`. Autograd fits each gradient to the shape
  /// that the accumulator was made for, and being held here, an accumulator is never made anew.
  void follow_shapes();

 private:
  struct Entry {
    at::Tensor parameter;
    /// Owned here, because a parameter refers to its accumulator only weakly.
    NodePtr accumulator;
    const void* before = nullptr;
    const void* after = nullptr;
    const void* tripwire = nullptr;
  };

  void refresh(std::size_t index);
  static void unhook(Entry& entry);

  GradientListener& listener_;
  std::vector<Entry> entries_;
};

}  // namespace isograd
