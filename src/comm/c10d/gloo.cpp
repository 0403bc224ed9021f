#include "comm/c10d/gloo.h"

#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include <sstream>

#include "base/network.h"
#include "base/quiet_pipes.h"
#include "base/settings.h"
#include "job/job.h"

namespace isograd {
namespace {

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
  const StorePtr store = make_group_store(team_, "store");
  try {
    const auto options = c10d::ProcessGroupGloo::Options::create(library_timeout(team_));
    options->threads = 1;
    add_devices(*options, team_.job->address());
    backend_ =
        c10::make_intrusive<c10d::ProcessGroupGloo>(store, team_.rank, team_.size(), options);
  } catch (const std::exception& error) {
    fail_in_library(team_, "Gloo", "the set-up of a group", team_.members, error);
  }
  // Rank 0 may not take its store away while another rank still reads it.
  team_.job->exchange("connected/" + team_.id, team_.members, "");
}

GlooGroup::~GlooGroup() {
  if (team_.job->status().failed()) {
    // Gloo cannot cancel a call, and its destructor would wait for one that will never end.
    abandon(backend_.release());
  }
}

}  // namespace isograd
