#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "comm/group_info.h"
#include "comm/kernels.h"
#include "comm/signature.h"

namespace isograd {

class NonFiniteDetector;

/// Elements per rank.
using Counts = std::span<const std::int64_t>;

/// A range of bytes. With a null address it reads as zeros, and writes to it are dropped.
struct ByteSpan {
  std::byte* data = nullptr;
  std::size_t bytes = 0;
};
/// Ranges of bytes that are treated as one flat tensor.
using ByteSpans = std::vector<ByteSpan>;

/// Computes the input of an all-gather just before it is sent, so that it is still in cache. It is
/// called with the number of leading elements that must be ready, which may exceed their total.
/// Null if the input is complete already.
using Producer = std::function<void(std::int64_t elements)>;

/// Collectives on scattered memory, which need not be packed into one tensor first. The contract is
/// that of `Transport`. `parts[r]` is the memory of rank r's share, and has the same sizes on all
/// ranks.
class PiecewiseTransport {
 public:
  virtual ~PiecewiseTransport() = default;

  /// A reduce-scatter. It reduces `parts[r]` over all ranks into rank r's `own`, whose spans have
  /// the same sizes as that part's.
  virtual void reduce_parts(const CollectiveCall& call, const ByteSpans& own,
                            std::span<const ByteSpans> parts, Reduction reduction) = 0;
  /// An all-gather. It sends `own`, and fills the other ranks' entries of `parts`. This rank's
  /// entry is not written.
  virtual void gather_parts(const CollectiveCall& call, std::span<const ByteSpans> parts,
                            const ByteSpans& own, const Producer& produce) = 0;
};

/// Carries a communicator's collectives.
///
/// Calls block and come one at a time. Tensors are contiguous, on the CPU and of the signature's
/// dtype, and outputs do not overlap inputs. Every call compares signatures before it changes a
/// tensor, and fails the job if they differ. For the exceptions on a device, see
/// `make_device_transport`.
class Transport {
 public:
  virtual ~Transport() = default;

  [[nodiscard]] virtual std::string_view name() const = 0;
  /// Local and thread-safe. A flat tensor in the memory that `all_reduce` is fastest on.
  virtual at::Tensor allocate(std::int64_t count, at::ScalarType dtype) = 0;

  /// This transport's collectives on scattered memory. Null if it needs packed tensors.
  virtual PiecewiseTransport* piecewise() { return nullptr; }
  /// Finds non-finite values during a reduction. Null if this transport cannot.
  virtual NonFiniteDetector* detector() { return nullptr; }

  virtual void barrier(const CollectiveCall& call) = 0;
  virtual void broadcast(const CollectiveCall& call, const at::Tensor& data) = 0;
  virtual void all_reduce(const CollectiveCall& call, const at::Tensor& data,
                          Reduction reduction) = 0;
  virtual void all_gather(const CollectiveCall& call, const at::Tensor& output,
                          const at::Tensor& input) = 0;
  /// `counts` divides `input` among the ranks, and is the same on all of them.
  virtual void reduce_scatter(const CollectiveCall& call, const at::Tensor& output,
                              const at::Tensor& input, Counts counts, Reduction reduction) = 0;
  /// Also fails the job if a rank expects another count than is sent to it.
  virtual void all_to_all(const CollectiveCall& call, const at::Tensor& output,
                          const at::Tensor& input, Counts output_counts, Counts input_counts) = 0;
};

/// Fails the job unless all `signatures`, which are by rank, are equal.
void check_signatures(const GroupInfo& info, const CollectiveCall& call,
                      std::span<const Signature> signatures);

/// Fails the job unless this rank expects as many elements as the communicator's rank `sender`
/// sends.
void check_count(const GroupInfo& info, const CollectiveCall& call, int sender, std::int64_t sent,
                 std::int64_t expected);

}  // namespace isograd
