#include "comm/c10d/library.h"

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <future>
#include <mutex>
#include <sstream>
#include <thread>

#include "base/descriptor.h"
#include "base/text.h"
#include "base/threads.h"
#include "job/job.h"
#include "job/wait.h"

namespace isograd {
namespace {

/// What a library opens for a group, beside a socket for each rank, and a few to spare: Gloo ends
/// the process if `accept` finds no free descriptor, even when no connection is waiting.
constexpr int kLibraryDescriptors = 8;
constexpr Milliseconds kGraceAfterDeath{500};
/// A rank that left may have done its part first, so the others get time to finish theirs.
constexpr Milliseconds kGraceAfterLeaving{5000};

struct AbandonedGroups {
  std::mutex mutex;
  std::vector<BackendPtr> groups;
};

/// Never destroyed, but reachable, so that a leak checker does not report the groups.
AbandonedGroups& abandoned() {
  static auto* const instance = new AbandonedGroups;
  return *instance;
}

}  // namespace

StorePtr make_group_store(const GroupInfo& info, const std::string& purpose) {
  require_descriptors(
      kLibraryDescriptors + info.size() + (info.rank == 0 ? kStoreDescriptors + info.size() : 0),
      "a new group");
  ServedStore served;
  if (info.rank == 0) {
    served = serve_store(info.job->address(), 0, info.timeout.get());
  }
  const auto addresses = info.job->exchange(text(purpose, "/", info.id), info.members,
                                            text(info.job->address(), " ", served.port));
  std::string address;
  std::uint16_t port = 0;
  std::istringstream(addresses.front()) >> address >> port;
  if (info.rank == 0) {
    return served.store;
  }
  const auto store = std::make_shared<StorePtr>();
  set_up_library(info, "a group's store", [=, deadline = Deadline(library_timeout(info))] {
    *store = connect_store(address, port, deadline);
  });
  return *store;
}

void await_library(const GroupInfo& info, const std::future<void>& end,
                   const std::function<WaitTarget()>& target, std::span<const int> peers,
                   PeerWatch::Phase phase) {
  Wait wait(*info.job, info.timeout.get(), target);
  PeerWatch peer_watch;
  while (end.wait_for(Wait::kPoll) != std::future_status::ready) {
    wait.check({});
    if (const auto missing = peer_watch.missing(*info.job, peers, phase)) {
      info.job->fail_without(*missing, target().call);
    }
  }
}

void set_up_library(const GroupInfo& info, const char* library, std::function<void()> action,
                    Milliseconds news_delay) {
  std::packaged_task<void()> task(std::move(action));
  std::future<void> result = task.get_future();
  start_thread(std::move(task)).detach();

  const std::string call = text("the set-up of ", library);
  await_library(
      info, result, [&] { return WaitTarget{.call = call, .ranks = info.members}; }, info.members,
      PeerWatch::Phase::Handshake);
  try {
    result.get();
  } catch (const std::exception& error) {
    fail_in_library(info, library, call, info.members, error, news_delay);
  }
}

void abandon(BackendPtr group) {
  const std::scoped_lock lock(abandoned().mutex);
  abandoned().groups.push_back(std::move(group));
}

void destroy_abandoned() {
  static constexpr Milliseconds kPatienceAtExit{500};
  const std::scoped_lock lock(abandoned().mutex);
  for (BackendPtr& group : std::exchange(abandoned().groups, {})) {
    start_thread([group = std::move(group)]() mutable {
      std::promise<void> destroyed;
      const AtExit at_exit(
          [end = destroyed.get_future().share()] { end.wait_for(kPatienceAtExit); });
      group.reset();
      destroyed.set_value();
    }).detach();
  }
}

std::vector<std::int64_t> in_bytes(Counts counts, std::size_t element_bytes) {
  std::vector<std::int64_t> bytes(counts.begin(), counts.end());
  for (std::int64_t& count : bytes) {
    count *= static_cast<std::int64_t>(element_bytes);
  }
  return bytes;
}

Milliseconds library_timeout(const GroupInfo& info) {
  return Deadline(info.timeout.get()).remaining() + std::chrono::seconds(30);
}

void fail_in_library(const GroupInfo& info, const char* library, const std::string& call,
                     std::span<const int> peers, const std::exception& error,
                     Milliseconds news_delay) {
  Job& job = *info.job;
  const Deadline deadline(news_delay);
  const auto fail_if_any = [&](Presence presence) {
    job.status().check();
    for (const int member : peers) {
      if (job.status().presence(member) == presence) {
        job.fail_without(member, call);
      }
    }
  };
  while (!deadline.passed()) {
    fail_if_any(Presence::Died);
    fail_if_any(Presence::Silent);
    fail_if_any(Presence::Left);
    std::this_thread::sleep_for(Milliseconds(2));
  }
  job.fail(Fault::Peer,
           text(library, " failed on rank ", job.rank(), " in ", call,
                ". The network may have failed, or another rank destroyed the group early: ",
                error.what()));
}

std::optional<int> PeerWatch::missing(const Job& job, std::span<const int> peers, Phase phase) {
  for (const int peer : peers) {
    const Presence presence = job.status().presence(peer);
    if (is_dead(presence) || (presence == Presence::Left && phase == Phase::Handshake)) {
      const Milliseconds grace = is_dead(presence) ? kGraceAfterDeath : kGraceAfterLeaving;
      if (graces_.try_emplace(peer, grace).first->second.passed()) {
        return peer;
      }
    }
  }
  return std::nullopt;
}

}  // namespace isograd
