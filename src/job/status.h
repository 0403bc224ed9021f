#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <string>
#include <vector>

namespace isograd {

enum class Fault : std::uint8_t { Mismatch, Peer, Timeout };

struct Failure {
  Fault fault = Fault::Peer;
  std::string message;
};

enum class Presence : std::uint8_t {
  Here,
  Left,
  Died,
  /// Frozen or cut off for so long that it counts as dead.
  Silent,
};

inline bool is_dead(Presence presence) {
  return presence == Presence::Died || presence == Presence::Silent;
}

/// What a rank knows of its job's health: the first failure, and who has gone. Thread-safe.
class Status {
 public:
  explicit Status(int size) : presence_(size) {}

  /// Keeps `failure` if it is the first, and says whether it was.
  bool record(const Failure& failure);
  [[nodiscard]] bool failed() const { return failed_.load(std::memory_order_acquire); }
  /// Throws the first failure, which must exist, as its public error type.
  [[noreturn]] void raise() const;
  void check() const {
    if (failed()) {
      raise();
    }
  }

  [[nodiscard]] Presence presence(int rank) const { return presence_[rank].load(); }
  /// Records how `rank` has gone, unless that is known. Returns whether it was not.
  bool record_departure(int rank, Presence how);

 private:
  std::mutex mutex_;
  /// Written once, before `failed_` is set.
  Failure failure_;
  std::atomic<bool> failed_{false};
  std::vector<std::atomic<Presence>> presence_;
};

}  // namespace isograd
