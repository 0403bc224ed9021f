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

/// Memory that is read as zeros, and not written to, if it has no address.
struct ByteSpan {
  std::byte* data = nullptr;
  std::size_t bytes = 0;
};
/// Taken as one sequence of elements.
using ByteSpans = std::vector<ByteSpan>;

/// Writes what a rank is about to send, so that it leaves while it is in cache. It is told how many
/// elements from the start are needed by now, which may be more than there are. Null if all exist.
using Producer = std::function<void(std::int64_t elements)>;

/// Collectives on many pieces of memory, which need not be packed first. The contract is that of
/// `Transport`, and `parts` has each rank's part, with sizes that are the same on all ranks.
class PiecewiseTransport {
 public:
  virtual ~PiecewiseTransport() = default;

  /// `own` has runs of the same sizes as this rank's part.
  virtual void reduce_parts(const CollectiveCall& call, const ByteSpans& own,
                            std::span<const ByteSpans> parts, Reduction reduction) = 0;
  /// Leaves this rank's part alone.
  virtual void gather_parts(const CollectiveCall& call, std::span<const ByteSpans> parts,
                            const ByteSpans& own, const Producer& produce) = 0;
};

/// Carries a communicator's collectives.
///
/// Calls block and come one at a time. Tensors are contiguous, on the CPU and of the signature's
/// dtype, and outputs do not overlap inputs. Every call compares signatures before it changes a
/// tensor, and fails the job if they differ. `make_device_transport` says how a device's differs.
class Transport {
 public:
  virtual ~Transport() = default;

  [[nodiscard]] virtual std::string_view name() const = 0;
  /// Local and thread-safe. A flat tensor in the memory that `all_reduce` is fastest on.
  virtual at::Tensor allocate(std::int64_t count, at::ScalarType dtype) = 0;

  /// Null if tensors must be packed.
  virtual PiecewiseTransport* piecewise() { return nullptr; }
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
