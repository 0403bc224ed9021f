#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "comm/group_info.h"
#include "comm/signature.h"

namespace isograd {

class Transport;

/// A collective with its arguments checked. The factories take those of `Group`'s calls, and throw
/// a `UsageError` for bad ones.
struct Operation {
  Signature signature;
  /// Either may be undefined. A call that works in place has only `output`.
  at::Tensor output;
  at::Tensor input;
  /// Elements per rank, for the calls that take them.
  std::vector<std::int64_t> output_counts;
  std::vector<std::int64_t> input_counts;
  /// What `ReduceOp::Average` divides by, if not by the number of ranks.
  std::optional<double> divisor;
  /// For an asynchronous call on a device: whether the caller sees to it that the tensors' memory
  /// is not reused too early. Otherwise the allocator is told, and holds it back until the call
  /// ends.
  bool caller_keeps_memory = false;

  static Operation barrier(CollectiveKind kind = CollectiveKind::Barrier);
  static Operation all_reduce(const at::Tensor& tensor, ReduceOp op);
  static Operation reduce(const GroupInfo& info, const at::Tensor& tensor, int root, ReduceOp op);
  static Operation broadcast(const GroupInfo& info, const at::Tensor& tensor, int root);
  static Operation all_gather(const GroupInfo& info, const at::Tensor& output,
                              const at::Tensor& input);
  static Operation gather(const GroupInfo& info, const at::Tensor& output, const at::Tensor& input,
                          int root);
  static Operation scatter(const GroupInfo& info, const at::Tensor& output, const at::Tensor& input,
                           int root);
  static Operation reduce_scatter(const GroupInfo& info, const at::Tensor& output,
                                  const at::Tensor& input, ReduceOp op);
  static Operation all_to_all(const GroupInfo& info, const at::Tensor& output,
                              const at::Tensor& input, at::IntArrayRef output_splits,
                              at::IntArrayRef input_splits);

  [[nodiscard]] c10::Device device() const;
  /// Copies strided or overlapping tensors into the form that a transport takes, and calls it.
  void perform(Transport& transport, const GroupInfo& info, const CollectiveCall& call) const;
  /// Collective and blocking. Compares the ranks' signatures and counts on `host`, and moves no
  /// data. A device's transport needs this, since it compares nothing.
  void compare(Transport& host, const GroupInfo& info, const CollectiveCall& call) const;
};

/// Throw a `UsageError`, naming `call`, unless a transport can read or write `tensor`.
void check_readable(const char* call, const at::Tensor& tensor);
void check_writable(const char* call, const at::Tensor& tensor);
void check_rank(const char* call, const GroupInfo& info, int rank);

}  // namespace isograd
