#pragma once

#include <span>
#include <vector>

#include "comm/shm/lockstep.h"
#include "comm/transport.h"

namespace isograd {

/// If a call has long spans, the ranks first tell each other where those lie, and read the ones in
/// shared memory in place. All the rest then passes through the slots.
class ShmPiecewise final : public PiecewiseTransport {
 public:
  explicit ShmPiecewise(Lockstep& ranks) : ranks_(ranks) {}

  void reduce_parts(const CollectiveCall& call, const ByteSpans& own,
                    std::span<const ByteSpans> parts, Reduction reduction) override;
  void gather_parts(const CollectiveCall& call, std::span<const ByteSpans> parts,
                    const ByteSpans& own, const Producer& produce) override;

 private:
  using Locations = std::vector<Location>;

  [[nodiscard]] Locations locate_long(std::span<const ByteSpans> parts) const;
  /// Collective. Fills the other ranks' entries of `tables`, which have their sizes already.
  void exchange(const CollectiveCall& call, std::vector<Locations>& tables);

  void reduce_staged(const CollectiveCall& call, const ByteSpans& own,
                     std::span<const ByteSpans> parts, Reduction reduction);
  void gather_staged(const CollectiveCall& call, std::span<const ByteSpans> parts,
                     const ByteSpans& own, const Producer& produce);

  Lockstep& ranks_;
};

}  // namespace isograd
