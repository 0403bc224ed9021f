#include "comm/shm/all_reduce.h"

namespace isograd {
namespace {

/// While all ranks' tensors together are no larger, dividing the work is not worth a barrier.
constexpr std::size_t kOneBarrierBytes = std::size_t{64} << 10;

struct ShmAllReduce {
  Lockstep& ranks;
  const CollectiveCall& call;
  std::byte* data;
  ByteRange whole;
  Reduction reduction;
  /// Empty if every rank reduces everything. Otherwise the range that each one reduces.
  std::vector<ByteRange> shares;

  /// With shares this is a pipelined reduce-scatter and all-gather. A slot then carries this rank's
  /// reduced share of one chunk, and its terms for the other ranks' shares of the next.
  [[nodiscard]] std::size_t staged_rounds() const {
    return shares.empty() ? rounds_for(whole.bytes, ranks.chunk())
                          : rounds_for(shares[0].bytes, ranks.share()) + 1;
  }

  void stage(std::size_t round) const {
    if (shares.empty()) {
      const ByteRange chunk = whole.slice(round, ranks.chunk());
      copy_bytes(ranks.outgoing().staging(), data + chunk.start, chunk.bytes);
    } else {
      ranks.write_shares(data, shares, round);
    }
  }

  void reduce_staged(std::size_t round) const {
    const int self = ranks.rank();
    const ByteRange own = shares.empty() ? whole.slice(round, ranks.chunk())
                                         : shares[self].slice(round, ranks.share());
    const std::size_t place = shares.empty() ? 0 : self * ranks.share();
    ranks.reduce(call, reduction, data + own.start, own.bytes, [&](int rank) {
      return rank == self ? data + own.start : ranks.incoming(rank).staging() + place;
    });
    if (shares.empty()) {
      return;
    }
    copy_bytes(ranks.outgoing().staging() + place, data + own.start, own.bytes);
    for (int rank = 0; rank < ranks.size() && round > 0; ++rank) {
      if (rank != self) {
        const ByteRange done = shares[rank].slice(round - 1, ranks.share());
        copy_bytes(data + done.start, ranks.incoming(rank).staging() + (rank * ranks.share()),
                   done.bytes);
      }
    }
  }

  /// After the barrier of the first round.
  void finish_staged() const {
    reduce_staged(0);
    for (std::size_t round = 1; round < staged_rounds(); ++round) {
      stage(round);
      ranks.arrive_and_wait(call);
      reduce_staged(round);
    }
  }

  /// After a barrier that has published where the tensors lie. Each rank reduces its share of a
  /// chunk into its own tensor, and then copies the other shares while they are still in cache.
  void finish_in_place() const {
    const int self = ranks.rank();
    std::vector<const std::byte*> tensors(ranks.size(), data);
    for (int rank = 0; rank < ranks.size(); ++rank) {
      if (const Location& location = ranks.incoming(rank).location; rank != self) {
        ranks.map(rank, location);
        tensors[rank] = ranks.address_of(rank, location);
      }
    }
    const std::size_t length = ranks.chunk() * ranks.size();
    for (std::size_t round = 0; round < rounds_for(whole.bytes, length); ++round) {
      const ByteRange chunk = whole.slice(round, length);
      const ByteRange own = chunk.share(self, ranks.size());
      on_all_threads(own.bytes, [&](ByteRange part) {
        ranks.reduce(call, reduction, data + own.start + part.start, part.bytes,
                     [&](int rank) { return tensors[rank] + own.start + part.start; });
      });
      ranks.arrive_and_wait(call);
      for (int distance = 1; distance < ranks.size(); ++distance) {
        const int rank = (self + distance) % ranks.size();
        const ByteRange share = chunk.share(rank, ranks.size());
        on_all_threads(share.bytes, [&](ByteRange part) {
          const std::size_t start = share.start + part.start;
          copy_bytes(data + start, tensors[rank] + start, part.bytes);
        });
      }
    }
    ranks.arrive_and_wait(call);
  }
};

}  // namespace

void shm_all_reduce(Lockstep& ranks, const CollectiveCall& call, ByteSpan data,
                    Reduction reduction) {
  ShmAllReduce algorithm{ranks, call, data.data, {0, data.bytes}, reduction, {}};
  const bool is_small = data.bytes <= std::min(ranks.chunk(), kOneBarrierBytes / ranks.size());
  // Two ranks read as much of each other with shares as without.
  for (int rank = 0; rank < ranks.size() && ranks.size() > 2 && !is_small; ++rank) {
    algorithm.shares.push_back(algorithm.whole.share(rank, ranks.size()));
  }
  // The first barrier says where a tensor lies, or else already carries its first round.
  const Location location = is_small ? Location() : ranks.heap()->locate(data.data, data.bytes);
  const bool is_shared = !is_small && location.bytes == data.bytes;
  ranks.outgoing().location = is_shared ? location : Location();
  if (!is_shared) {
    algorithm.stage(0);
  }
  ranks.arrive_and_wait(call);
  int shared = 0;
  for (int rank = 0; rank < ranks.size(); ++rank) {
    shared += ranks.incoming(rank).location.bytes != 0 ? 1 : 0;
  }
  if (shared == ranks.size()) {
    ranks.read_in_place(call, [&] { algorithm.finish_in_place(); });
    return;
  }
  if (shared > 0) {
    algorithm.stage(0);
    ranks.arrive_and_wait(call);
  }
  algorithm.finish_staged();
}

}  // namespace isograd
