#pragma once

#include <c10/util/FunctionRef.h>

#include <chrono>
#include <map>
#include <memory>
#include <optional>
#include <span>

#include "comm/shm/heap.h"

namespace isograd {

class Job;

/// What the ranks of one host share: each other's heaps, and a way to wake each other. Ranks are
/// those of the job. Thread-safe.
class ShmHost {
 public:
  /// Collective over the job's ranks on this host.
  explicit ShmHost(Job& job);

  /// Whether this rank has been handed the heap of each of `ranks`.
  [[nodiscard]] bool shares_with(std::span<const int> ranks) const;
  /// This rank's heap, and a read-only mapping of a peer's. Both need `shares_with` to be true.
  [[nodiscard]] const std::shared_ptr<Heap>& heap() const { return heap_; }
  [[nodiscard]] Mapping map(int rank, Extent extent,
                            Mapping::Paging paging = Mapping::Paging::AtOnce) const;

  /// A word of `rank`'s heap, if it can be read. It uses `pread`, because reading a freed page
  /// through a mapping would allocate that page again.
  [[nodiscard]] std::optional<std::uint64_t> read_word(int rank, std::uint64_t offset) const;

  /// Polls `ready` for a moment, and returns its last value.
  [[nodiscard]] bool spin(c10::function_ref<bool()> ready) const;
  /// Sleeps, unless `ready`, until `wake` or for `Wait::kPoll`. Returns whether it is ready then.
  [[nodiscard]] bool sleep(c10::function_ref<bool()> ready) const;
  /// Wakes `rank`'s sleeping threads. Call it after a sequentially consistent store that they may
  /// be waiting for.
  void wake(int rank) const;

 private:
  struct Peer {
    Descriptor file;
    /// The first page of the rank's heap, and the only one that others write to.
    Mapping futex;
  };

  [[nodiscard]] int file_of(int rank) const;

  int rank_;
  /// How long a user's thread spins. It is long only if no other rank needs the core.
  std::chrono::microseconds spin_limit_;
  std::shared_ptr<Heap> heap_;
  std::map<int, Peer> peers_;
};

}  // namespace isograd
