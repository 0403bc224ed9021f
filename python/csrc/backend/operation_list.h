#pragma once

#include <vector>

#include "comm/call_scope.h"

namespace isograd::python {

/// Throws a `UsageError` unless `device` is the CPU. The backend's futures do not synchronise
/// streams.
void check_on_cpu(const char* call, c10::Device device);

/// A torch.distributed call on lists of tensors, as copies into flat tensors, collectives on those,
/// and copies back. It holds only aliases, so any thread may drop it without the GIL. The methods
/// that add to it throw a `UsageError` for bad arguments.
class OperationList {
 public:
  /// `call` names it in messages, and must be a literal.
  OperationList(const char* call, const GroupInfo& info) : call_(call), info_(&info) {}

  void add(Operation operation);
  void all_reduce(at::TensorList tensors, ReduceOp op);
  /// These lists hold one tensor per rank. Their sizes may differ.
  void all_gather(at::TensorList outputs, const at::Tensor& input);
  void reduce_scatter(const at::Tensor& output, at::TensorList inputs, ReduceOp op);
  void all_to_all(at::TensorList outputs, at::TensorList inputs);
  /// These lists hold one tensor per rank, all of one size. They are ignored except on `root`.
  void gather(at::TensorList outputs, const at::Tensor& input, int root);
  void scatter(const at::Tensor& output, at::TensorList inputs, int root);

  [[nodiscard]] const char* call() const { return call_; }
  void perform(const CallScope& scope) const;

 private:
  struct Copy {
    at::Tensor to;
    at::Tensor from;
  };

  /// A flat tensor that is filled from `parts` before the operations.
  at::Tensor packed(at::TensorList parts);
  /// Copies `flat` into `parts` after the operations, and returns it.
  at::Tensor unpacked(at::Tensor flat, at::TensorList parts);
  [[nodiscard]] at::Tensor flat_like(at::TensorList parts) const;
  void check_one_per_rank(at::TensorList parts) const;
  void check_like(const at::Tensor& part, const at::Tensor& own) const;

  const char* call_;
  const GroupInfo* info_;
  std::vector<Copy> before_;
  std::vector<Operation> operations_;
  std::vector<Copy> after_;
};

}  // namespace isograd::python
