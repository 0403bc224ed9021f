#pragma once

// What it takes to use any of LibTorch's process groups within a job.

#include <functional>
#include <future>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "comm/transport.h"
#include "job/job.h"
#include "job/store.h"

namespace isograd {

/// A dying process may close a driver's sockets, then spend seconds freeing its device, and only
/// then close those by which the job learns of its death.
constexpr Milliseconds kDeviceNewsDelay{15000};

/// Collective. The first rank serves a store for one process group alone, so no other rank has to
/// stay for it. `purpose` tells it from the team's other stores.
StorePtr make_group_store(const GroupInfo& info, const std::string& purpose);

/// Runs `action` of setting `library` up. Libraries cannot be interrupted, so it runs on a thread
/// that is left behind if the job fails or a rank goes, and must own all that it uses.
void set_up_library(const GroupInfo& info, const char* library, std::function<void()> action,
                    Milliseconds news_delay = kNewsDelay);

/// Longer than the team's, whose errors say more.
Milliseconds library_timeout(const GroupInfo& info);

/// Turns one of `library`'s errors into the job's failure. It names the first of `peers`, the ranks
/// of the job that the call involves, that has gone.
[[noreturn]] void fail_in_library(const GroupInfo& info, const char* library,
                                  const std::string& call, std::span<const int> peers,
                                  const std::exception& error,
                                  Milliseconds news_delay = kNewsDelay);

/// Takes a process group that must never be destroyed. It stays reachable, so that a leak checker
/// does not report it.
void abandon(const void* group);

/// The libraries move bytes, so that they need to know no dtype.
std::vector<std::int64_t> in_bytes(Counts counts, std::size_t element_bytes);

/// Watches the peers of one call, because a library misses the end of a rank whose forked children
/// keep its sockets open.
class PeerWatch {
 public:
  /// A greeting is a signature or a header: a few bytes, which take no time once all have come.
  enum class Phase : std::uint8_t { Handshake, Data };

  /// One of `peers`, which are ranks of the job, that went so long ago that the call has failed.
  std::optional<int> missing(const Job& job, std::span<const int> peers, Phase phase);

 private:
  std::map<int, Deadline> graces_;
};

/// Blocks until a library's call has come to its `end`. Throws if the job fails first, or if one of
/// `peers` goes.
void await_library(const GroupInfo& info, const std::future<void>& end,
                   const std::function<WaitTarget()>& target, std::span<const int> peers,
                   PeerWatch::Phase phase);

}  // namespace isograd
