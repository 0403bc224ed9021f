#pragma once

// A `state_dict` has copies of sharded weights, where one process would have aliases. So that
// loading into it in place takes effect, a copy is searched for edits whenever its parameter is
// about to be used.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

namespace isograd {

/// A checksum of a dense tensor. On an accelerator it waits for the device, but copies no weights.
std::uint64_t checksum_in_place(const at::Tensor& weights);

/// The copies of one parameter. All that are up to date share their memory, which is freed with the
/// last of them unless it holds an edit. One thread at a time, but any thread may drop a copy.
class WeightCopies {
 public:
  /// Returns a copy of the parameter's whole `weights`.
  at::Tensor lend(const at::Tensor& weights);
  /// The copy, if it has been edited since the last call, or an undefined tensor. `weights` are
  /// undefined unless the parameter is unsharded.
  at::Tensor take_edit(const at::Tensor& weights);
  /// By how much the edits taken since the last call have changed the checksum.
  std::uint64_t take_change() { return std::exchange(change_, 0); }
  /// Says that the weights change. An edit to an older copy then only draws a warning.
  void expire();

 private:
  struct Copy;

  std::shared_ptr<Copy> current_;
  /// These are searched only when autograd has seen an edit, and when they are dropped.
  std::vector<std::weak_ptr<Copy>> expired_;
  std::uint64_t change_ = 0;
};

}  // namespace isograd
