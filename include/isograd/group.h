#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <string_view>

namespace isograd {

class Communicator;
class Completion;

/// How a reduction combines the ranks' values. Floats narrower than 32 bits are combined in 32
/// bits and rounded once. On `bool`, `Sum` is "or" and `Product` is "and".
enum class ReduceOp : std::uint8_t { Sum, Average, Product, Min, Max, BitAnd, BitOr, BitXor };

/// An asynchronous call. Dropping the handle does not cancel the call. Thread-safe.
class Work {
 public:
  /// Blocks until the call has ended, and throws its error if it failed. For a device's tensors, it
  /// makes the result usable on the current stream, which the host need not have waited for.
  void wait() const;
  /// Whether `wait` would return or throw at once.
  [[nodiscard]] bool done() const;

 private:
  friend struct Internals;
  explicit Work(std::shared_ptr<Completion> completion);

  std::shared_ptr<Completion> completion_;
};

/// A copyable handle to a set of ranks.
///
/// All ranks must make the same collective calls in the same order; otherwise each gets a
/// `MismatchError`. Tensors may have any dtype, strides and size. Ranks must agree on the dtype and
/// on the number of elements, which are taken in row-major order. Autograd does not see the calls.
///
/// An `_async` form never blocks. It keeps its tensors' memory alive, and the caller must leave
/// them alone until the `Work` is done. A blocking collective runs after the pending ones. Any
/// thread may call, but the order of the calls must be the same on all ranks.
///
/// Tensors may be on the CPU or on one device of each rank. A call on an accelerator follows the
/// work on the current stream, and its result is for that stream, or for the one that is current in
/// `Work::wait`. The first collective on a device waits for all ranks, in either form.
class Group {
 public:
  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  /// What carries this group's CPU tensors: "shm", "gloo" or, between hosts, "shm+gloo".
  [[nodiscard]] std::string_view transport() const;

  /// Collective. Returns the group of the ranks that passed the same `color`, ordered by `key` and
  /// then by their rank in this group.
  [[nodiscard]] Group split(int color, int key = 0) const;

  /// Local. An uninitialised tensor that `all_reduce` can reduce where it lies, without staging
  /// copies, when every rank passes such a tensor. Allocation is slow, so keep the tensor.
  [[nodiscard]] at::Tensor empty(at::IntArrayRef sizes, at::ScalarType dtype = at::kFloat) const;

  /// Replaces `tensor` with the reduction over all ranks.
  void all_reduce(const at::Tensor& tensor, ReduceOp op = ReduceOp::Sum) const;
  [[nodiscard]] Work all_reduce_async(const at::Tensor& tensor, ReduceOp op = ReduceOp::Sum) const;

  /// As `all_reduce` on `root`. The other ranks' tensors are left unchanged.
  void reduce(const at::Tensor& tensor, int root, ReduceOp op = ReduceOp::Sum) const;
  [[nodiscard]] Work reduce_async(const at::Tensor& tensor, int root,
                                  ReduceOp op = ReduceOp::Sum) const;

  /// Replaces `tensor` with that of `root`.
  void broadcast(const at::Tensor& tensor, int root) const;
  [[nodiscard]] Work broadcast_async(const at::Tensor& tensor, int root) const;

  /// Fills `output`, which is `size()` times as large as `input`, with the inputs in rank order.
  void all_gather(const at::Tensor& output, const at::Tensor& input) const;
  [[nodiscard]] Work all_gather_async(const at::Tensor& output, const at::Tensor& input) const;

  /// As `all_gather` on `root`. The other ranks' `output` is ignored and may be undefined.
  void gather(const at::Tensor& output, const at::Tensor& input, int root) const;
  [[nodiscard]] Work gather_async(const at::Tensor& output, const at::Tensor& input,
                                  int root) const;

  /// Gives rank `r` the `r`th of `size()` equal parts of `root`'s `input`. The other ranks' `input`
  /// is ignored and may be undefined.
  void scatter(const at::Tensor& output, const at::Tensor& input, int root) const;
  [[nodiscard]] Work scatter_async(const at::Tensor& output, const at::Tensor& input,
                                   int root) const;

  /// Gives rank `r` the `r`th of `size()` equal parts of the reduced `input`.
  void reduce_scatter(const at::Tensor& output, const at::Tensor& input,
                      ReduceOp op = ReduceOp::Sum) const;
  [[nodiscard]] Work reduce_scatter_async(const at::Tensor& output, const at::Tensor& input,
                                          ReduceOp op = ReduceOp::Sum) const;

  /// Sends the `r`th part of `input` to rank `r`, and fills the `r`th part of `output` from rank
  /// `r`. The splits give each part's length along dimension 0; empty splits mean equal parts.
  void all_to_all(const at::Tensor& output, const at::Tensor& input,
                  at::IntArrayRef output_splits = {}, at::IntArrayRef input_splits = {}) const;
  [[nodiscard]] Work all_to_all_async(const at::Tensor& output, const at::Tensor& input,
                                      at::IntArrayRef output_splits = {},
                                      at::IntArrayRef input_splits = {}) const;

  /// Returns when every rank has made the call.
  void barrier() const;
  [[nodiscard]] Work barrier_async() const;

  /// Messages between two ranks with one tag (0 to 2^30 - 1) arrive in order, independently of
  /// other tags and of collectives. `send` may wait for the matching `recv`.
  void send(const at::Tensor& tensor, int to, int tag = 0) const;
  [[nodiscard]] Work send_async(const at::Tensor& tensor, int to, int tag = 0) const;
  void recv(const at::Tensor& tensor, int from, int tag = 0) const;
  [[nodiscard]] Work recv_async(const at::Tensor& tensor, int from, int tag = 0) const;

 private:
  friend struct Internals;
  explicit Group(std::shared_ptr<Communicator> comm);

  std::shared_ptr<Communicator> comm_;
};

}  // namespace isograd
