#pragma once

// Set-up, waits and errors for calls into a communication library, which is Gloo or NCCL behind one
// of LibTorch's process groups.

#include <functional>
#include <future>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "comm/c10d/process_group_factory.h"
#include "comm/transport.h"
#include "job/job.h"
#include "job/store.h"

namespace isograd {

/// As `kNewsDelay`, for a device's library. A dying process may close that library's sockets, spend
/// seconds freeing its device, and only then close the monitor's, by which the job learns of its
/// death.
constexpr Milliseconds kDeviceNewsDelay{15000};

/// Collective. A store for one process group, served by the group's first rank, so that no rank
/// outside the group has to stay alive for it. `purpose` distinguishes it from the group's other
/// stores.
StorePtr make_group_store(const GroupInfo& info, const std::string& purpose);

/// Runs `action`, a blocking part of `library`'s set-up. A library cannot be interrupted, so
/// `action` runs on a thread that is abandoned if the job fails or a rank goes. It must therefore
/// own all that it uses.
void set_up_library(const GroupInfo& info, const char* library, std::function<void()> action,
                    Milliseconds news_delay = kNewsDelay);

/// The time-out of a library's process group, which is fixed while a group's may still be raised.
/// isograd's own waits have the real one. In milliseconds, this fits in 32 bits.
constexpr Milliseconds kProcessGroupTimeout = std::chrono::days(24);

/// The time-out for one call into a library. It is longer than the group's, so that isograd's more
/// helpful error comes first.
Milliseconds library_timeout(const GroupInfo& info);

/// Fails the job after an error of `library`. `peers` are the ranks of the job that the call
/// involves. If one of them turns out to have gone within `news_delay`, the message blames that
/// rank.
[[noreturn]] void fail_in_library(const GroupInfo& info, const char* library,
                                  const std::string& call, std::span<const int> peers,
                                  const std::exception& error,
                                  Milliseconds news_delay = kNewsDelay);

/// Keeps a process group of a failed job, because its destructor may hang.
void abandon(BackendPtr group);
/// For a process that outlives its jobs. Destroys each abandoned group, on a thread of its own for
/// which the process's exit waits a moment.
void destroy_abandoned();

/// Converts counts of elements to counts of bytes. The libraries get bytes, so that they need not
/// support every dtype.
std::vector<std::int64_t> in_bytes(Counts counts, std::size_t element_bytes);

/// Notices that a peer of one call has gone. A library misses that if the peer's forked children
/// keep its sockets open.
class PeerWatch {
 public:
  /// A handshake is an exchange of signatures or of a header, which is quick once all ranks have
  /// come. A peer that has left during a handshake never made the call. One that has left during
  /// the data may have sent its part.
  enum class Phase : std::uint8_t { Handshake, Data };

  /// Returns one of `peers`, which are ranks of the job, that has been gone for so long that the
  /// call cannot end any more.
  std::optional<int> missing(const Job& job, std::span<const int> peers, Phase phase);

 private:
  std::map<int, Deadline> graces_;
};

/// Blocks until `end` is ready. Throws if the job fails first, or if one of `peers` goes.
void await_library(const GroupInfo& info, const std::future<void>& end,
                   const std::function<WaitTarget()>& target, std::span<const int> peers,
                   PeerWatch::Phase phase);

}  // namespace isograd
