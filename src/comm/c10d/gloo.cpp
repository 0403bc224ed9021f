#include "comm/c10d/gloo.h"

#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include <sstream>
#include <thread>

#include "base/network.h"
#include "base/quiet_pipes.h"
#include "base/settings.h"
#include "base/text.h"
#include "job/job.h"
#include "job/store.h"

namespace isograd {
namespace {

constexpr Milliseconds kGraceAfterDeath{500};
/// A rank that left may have done its part first, so the others get time to finish theirs.
constexpr Milliseconds kGraceAfterLeaving{5000};

/// The first rank serves a store for this group alone, so no other rank has to stay for it.
StorePtr make_store(const Team& team) {
  ServedStore served;
  if (team.rank == 0) {
    served = serve_store(team.job->address(), 0, team.timeout);
  }
  const auto offers = team.job->exchange("store/" + team.id, team.members,
                                         text(team.job->address(), " ", served.port));
  std::string address;
  std::uint16_t port = 0;
  std::istringstream(offers.front()) >> address >> port;
  return team.rank == 0 ? served.store : connect_store(address, port, Deadline(team.timeout));
}

void add_devices(c10d::ProcessGroupGloo::Options& options, const std::string& address) {
  const auto interfaces = variable("GLOO_SOCKET_IFNAME");
  if (!interfaces || is_loopback(address)) {
    options.devices.push_back(c10d::ProcessGroupGloo::createDeviceForHostname(address));
    return;
  }
  std::istringstream names(*interfaces);
  for (std::string name; std::getline(names, name, ',');) {
    options.devices.push_back(c10d::ProcessGroupGloo::createDeviceForInterface(name));
  }
}

}  // namespace

GlooGroup::GlooGroup(Team team) : team_(std::move(team)) {
  const QuietPipes quiet;
  const StorePtr store = make_store(team_);
  try {
    const auto options = c10d::ProcessGroupGloo::Options::create(gloo_timeout());
    options->threads = 1;
    add_devices(*options, team_.job->address());
    backend_ =
        c10::make_intrusive<c10d::ProcessGroupGloo>(store, team_.rank, team_.size(), options);
  } catch (const std::exception& error) {
    fail("the set-up of a group", team_.members, error);
  }
  // Rank 0 may not take its store away while another rank still reads it.
  team_.job->exchange("connected/" + team_.id, team_.members, "");
}

GlooGroup::~GlooGroup() {
  if (team_.job->status().failed()) {
    // Gloo cannot cancel a call, and its destructor would wait for one that will never end.
    static_cast<void>(backend_.release());
  }
}

Milliseconds GlooGroup::gloo_timeout() const {
  return Deadline(team_.timeout).remaining() + std::chrono::seconds(30);
}

void GlooGroup::fail(const std::string& call, std::span<const int> peers,
                     const std::exception& error) const {
  Job& job = *team_.job;
  const Deadline deadline(kNewsDelay);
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
    fail_if_any(Presence::Left);
    std::this_thread::sleep_for(Milliseconds(2));
  }
  job.fail(Fault::Peer, text("Gloo failed on rank ", job.rank(), " in ", call,
                             ". Another rank may have destroyed the group early: ", error.what()));
}

std::optional<int> Lookout::missing(const Job& job, std::span<const int> peers, Stage stage) {
  for (const int peer : peers) {
    const Presence presence = job.status().presence(peer);
    if (presence == Presence::Died || (presence == Presence::Left && stage == Stage::Greeting)) {
      const Milliseconds grace = presence == Presence::Died ? kGraceAfterDeath : kGraceAfterLeaving;
      if (graces_.try_emplace(peer, grace).first->second.passed()) {
        return peer;
      }
    }
  }
  return std::nullopt;
}

}  // namespace isograd
