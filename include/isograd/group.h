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

/// A handle to an asynchronous call. Dropping it does not cancel the call. Thread-safe.
class Work {
 public:
  /// Blocks until the call has ended, and throws its error if it failed. For tensors on an
  /// accelerator, it makes the current stream wait for the result, so it may return before the
  /// device has finished.
  void wait() const;
  /// Whether `wait` would return or throw at once.
  [[nodiscard]] bool done() const;

 private:
  friend struct Internals;
  explicit Work(std::shared_ptr<Completion> completion);

  std::shared_ptr<Completion> completion_;
};

/// A process group: a copyable handle to a set of ranks, with collectives, sends and receives.
///
/// All ranks must make the same collective calls in the same order; otherwise each gets a
/// `MismatchError`. Tensors may have any dtype, strides and size. Ranks must agree on the dtype and
/// on the number of elements, which are taken in row-major order. Autograd does not see the calls.
///
/// An `_async` form never blocks. It keeps its tensors' memory alive, and the caller must not use
/// those tensors until the `Work` is done. A blocking collective runs after the pending ones. Any
/// thread may call, but the order of the calls must be the same on all ranks.
///
/// Tensors may be on the CPU or on one device of each rank. A call on an accelerator runs after the
/// work that is queued on the current stream. Its result is ready for that stream or, after an
/// `_async` form, for the stream that is current in `Work::wait`. The first collective on a device
/// waits for all ranks, even in its `_async` form.
///
/// Throughout isograd's headers, "collective" means that every rank of the group must make the
/// call, and "local" that the call involves no other rank.
class Group {
 public:
  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  /// The transport of this group's CPU tensors: "shm" (shared memory), "gloo" or, between hosts,
  /// "shm+gloo".
  [[nodiscard]] std::string_view transport() const;

  /// Collective. Returns the group of the ranks that passed the same `color`, ordered by `key` and
  /// then by their rank in this group.
  [[nodiscard]] Group split(int color, int key = 0) const;

  /// Local. Allocates an uninitialised tensor that `all_reduce` can reduce in place, without copies
  /// through a staging buffer, when every rank passes such a tensor. Allocation is slow, so reuse
  /// the tensor.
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

  /// Point-to-point transfers. Messages between two ranks with the same tag (0 to 2^30 - 1) arrive
  /// in order, independently of other tags and of collectives. `send` may wait for the matching
  /// `recv`.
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
