#include "comm/shm/piecewise.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "comm/shm/cursor.h"

namespace isograd {
namespace {

/// A call of this size has results that would leave the cache before they are read, so it writes
/// them with non-temporal stores.
bool is_uncached(std::span<const ByteSpans> parts) {
  return longest_of(parts) * parts.size() >= std::size_t{12} << 20;
}

/// Only these are looked for in shared memory.
bool is_long(const ByteSpan& span) {
  return span.bytes >= std::size_t{16} << 10;
}

bool has_long(std::span<const ByteSpans> parts) {
  return parts.size() > 1 && std::ranges::any_of(parts, [](const ByteSpans& spans) {
           return std::ranges::any_of(spans, is_long);
         });
}

ByteSpan subspan(const ByteSpan& span, std::size_t start, std::size_t end) {
  return {span.data == nullptr ? nullptr : span.data + start, end - start};
}

/// What is left of `spans` without the parts in `table`, which has an entry for each long span.
ByteSpans unshared(const ByteSpans& spans, std::span<const Location> table) {
  ByteSpans rest;
  auto entry = table.begin();
  for (const ByteSpan& span : spans) {
    const Location shared = is_long(span) ? *entry++ : Location();
    if (shared.skipped > 0) {
      rest.push_back(subspan(span, 0, shared.skipped));
    }
    rest.push_back(subspan(span, shared.skipped + shared.bytes, span.bytes));
  }
  return rest;
}

void copy_result(std::byte* to, const std::byte* from, std::size_t bytes, bool uncached) {
  uncached ? copy_non_temporal(to, from, bytes) : copy_bytes(to, from, bytes);
}

template <typename TermOf>
void reduce_result(Lockstep& ranks, const CollectiveCall& call, Reduction reduction, ByteSpan out,
                   bool uncached, TermOf term_of) {
  if (!uncached || reduction.adds_to_output) {
    ranks.reduce(call, reduction, out.data, out.bytes, term_of);
    return;
  }
  alignas(ShmSegment::kLine) std::array<std::byte, 8192> block;
  for (std::size_t done = 0; done < out.bytes; done += block.size()) {
    const std::size_t bytes = std::min(block.size(), out.bytes - done);
    ranks.reduce(call, reduction, block.data(), bytes,
                 [&](int rank) { return term_of(rank) + done; });
    stream_bytes(out.data + done, block.data(), bytes);
  }
  fence_non_temporal();
}

}  // namespace

ShmPiecewise::Locations ShmPiecewise::locate_long(std::span<const ByteSpans> parts) const {
  Locations table;
  for (const ByteSpans& spans : parts) {
    for (const ByteSpan& span : spans) {
      if (is_long(span)) {
        table.push_back(ranks_.heap()->locate(span.data, span.bytes));
      }
    }
  }
  return table;
}

void ShmPiecewise::exchange(const CollectiveCall& call, std::vector<Locations>& tables) {
  std::vector<ByteSpans> parts;
  parts.reserve(tables.size());
  for (Locations& table : tables) {
    parts.push_back(
        {{reinterpret_cast<std::byte*>(table.data()), table.size() * sizeof(Location)}});
  }
  gather_staged(call, parts, parts[ranks_.rank()], nullptr);
  for (int rank = 0; rank < ranks_.size(); ++rank) {
    if (rank != ranks_.rank()) {
      std::ranges::for_each(tables[rank], [&](const Location& each) { ranks_.map(rank, each); });
    }
  }
}

void ShmPiecewise::reduce_parts(const CollectiveCall& call, const ByteSpans& own,
                                std::span<const ByteSpans> parts, Reduction reduction) {
  if (!has_long(parts)) {
    reduce_staged(call, own, parts, reduction);
    return;
  }
  ranks_.read_in_place(call, [&] {
    std::vector<Locations> tables(ranks_.size(), locate_long(parts));
    exchange(call, tables);
    const bool uncached = is_uncached(parts);
    std::vector<ByteSpans> staged_parts(ranks_.size());
    ByteSpans staged_own;
    std::size_t entries = 0;
    for (int owner = 0; owner < ranks_.size(); ++owner) {
      for (std::size_t index = 0; index < parts[owner].size(); ++index) {
        const ByteSpan& input = parts[owner][index];
        const std::size_t entry = is_long(input) ? entries++ : 0;
        const auto is_shared = [&](const Locations& of) { return of[entry].bytes == input.bytes; };
        const bool is_own = owner == ranks_.rank();
        if (!is_long(input) || !std::ranges::all_of(tables, is_shared)) {
          staged_parts[owner].push_back(input);
          if (is_own) {
            staged_own.push_back(own[index]);
          }
        } else if (is_own && own[index].data != nullptr) {
          on_all_threads(input.bytes, [&](ByteRange part) {
            const auto term_of = [&](int rank) {
              return (rank == owner ? input.data : ranks_.address_of(rank, tables[rank][entry])) +
                     part.start;
            };
            reduce_result(ranks_, call, reduction, {own[index].data + part.start, part.bytes},
                          uncached, term_of);
          });
        }
      }
    }
    reduce_staged(call, staged_own, staged_parts, reduction);
  });
}

void ShmPiecewise::gather_parts(const CollectiveCall& call, std::span<const ByteSpans> parts,
                                const ByteSpans& own, const Producer& produce) {
  if (!has_long(parts)) {
    gather_staged(call, parts, own, produce);
    return;
  }
  std::vector<Locations> tables;
  tables.reserve(parts.size());
  for (const ByteSpans& spans : parts) {
    tables.emplace_back(std::ranges::count_if(spans, is_long));
  }
  const Locations& own_table = tables[ranks_.rank()] = locate_long({&own, 1});
  const bool shares_any = std::ranges::any_of(own_table, &Location::bytes);
  if (produce && shares_any) {
    produce(INT64_MAX);
  }
  ranks_.read_in_place(call, [&] {
    exchange(call, tables);
    const bool uncached = is_uncached(parts);
    std::vector<ByteSpans> staged_parts(ranks_.size());
    staged_parts[ranks_.rank()] = unshared(own, own_table);
    for (int distance = 1; distance < ranks_.size(); ++distance) {
      const int rank = (ranks_.rank() + distance) % ranks_.size();
      auto entry = tables[rank].begin();
      for (const ByteSpan& output : parts[rank]) {
        const Location shared = is_long(output) ? *entry++ : Location();
        if (output.data != nullptr && shared.bytes > 0) {
          on_all_threads(shared.bytes, [&](ByteRange part) {
            copy_result(output.data + shared.skipped + part.start,
                        ranks_.address_of(rank, shared) + part.start, part.bytes, uncached);
          });
        }
      }
      staged_parts[rank] = unshared(parts[rank], tables[rank]);
    }
    gather_staged(call, staged_parts, staged_parts[ranks_.rank()], shares_any ? nullptr : produce);
  });
}

void ShmPiecewise::reduce_staged(const CollectiveCall& call, const ByteSpans& own,
                                 std::span<const ByteSpans> parts, Reduction reduction) {
  const int self = ranks_.rank();
  std::vector<Cursor> inputs(parts.begin(), parts.end());
  Cursor output(own);
  const std::size_t length = ranks_.share();
  const bool uncached = is_uncached(parts);
  for (std::size_t round = rounds_for(longest_of(parts), length); round > 0; --round) {
    for (int rank = 0; rank < ranks_.size(); ++rank) {
      if (rank != self) {
        inputs[rank].copy_to(ranks_.outgoing().staging() + (rank * length), length);
      }
    }
    ranks_.arrive_and_wait(call);
    output.advance(length, [&](ByteSpan slice, std::size_t offset) {
      const auto staged = [&](int rank) {
        return ranks_.incoming(rank).staging() + (self * length) + offset;
      };
      const std::byte* term = inputs[self].take(slice.bytes).data;
      if (term == nullptr) {
        // No peer reads this rank's own share of its slot.
        term = static_cast<std::byte*>(std::memset(staged(self), 0, slice.bytes));
      }
      if (slice.data != nullptr) {
        reduce_result(ranks_, call, reduction, slice, uncached,
                      [&](int rank) { return rank == self ? term : staged(rank); });
      }
    });
  }
}

void ShmPiecewise::gather_staged(const CollectiveCall& call, std::span<const ByteSpans> parts,
                                 const ByteSpans& own, const Producer& produce) {
  std::vector<Cursor> outputs(parts.begin(), parts.end());
  Cursor input(own);
  const std::size_t chunk = ranks_.chunk();
  const std::size_t rounds = rounds_for(longest_of(parts), chunk);
  const bool uncached = is_uncached(parts);
  for (std::size_t round = 1; round <= rounds; ++round) {
    if (produce) {
      produce(static_cast<std::int64_t>(round * chunk / c10::elementSize(call.signature.dtype)));
    }
    input.copy_to(ranks_.outgoing().staging(), chunk);
    ranks_.arrive_and_wait(call);
    for (int distance = 1; distance < ranks_.size(); ++distance) {
      const int rank = (ranks_.rank() + distance) % ranks_.size();
      outputs[rank].advance(chunk, [&](ByteSpan slice, std::size_t offset) {
        if (slice.data != nullptr) {
          copy_result(slice.data, ranks_.incoming(rank).staging() + offset, slice.bytes, uncached);
        }
      });
    }
  }
}

}  // namespace isograd
