#include "comm/device_link.h"

#include <map>

#include "base/text.h"
#include "comm/c10d/communicator.h"
#include "device/streams.h"
#include "job/job.h"

namespace isograd {
namespace {

/// Collective. Why the ranks cannot all use `driver`, or nothing if they can.
std::string find_obstacle(const Team& team, c10::Device device, const Driver* driver,
                          const std::string& why_none) {
  const auto reasons =
      team.job->exchange("drivers/" + team.id, team.members, driver == nullptr ? why_none : "");
  for (int rank = 0; rank < team.size(); ++rank) {
    if (!reasons[rank].empty()) {
      return text("on rank ", team.members[rank], ", ", reasons[rank]);
    }
  }
  const std::string shared = find_shared_device(team, driver->identify(device));
  return shared.empty() ? "" : text(shared, ", which ", driver->name(), " does not allow");
}

}  // namespace

DeviceLink::DeviceLink(const Team& team, c10::Device device, TransportChoice choice)
    : device_(device) {
  if (!has_streams(device)) {
    return;
  }
  stream_ = side_stream(device);
  if (choice == TransportChoice::Gloo) {
    return;
  }
  std::string why_none;
  const Driver* driver = find_driver(device.type(), why_none);
  const std::string obstacle = find_obstacle(team, device, driver, why_none);
  if (obstacle.empty()) {
    communicator_ = make_communicator(team, *driver, device);
  } else if (team.rank == 0 && team.size() > 1) {
    warn(text(obstacle, ". ", device.type(),
              " tensors fall back to the host: shared memory on one host, Gloo between hosts."));
  }
}

Transport* DeviceLink::communicator_for(const Signature& signature) const {
  return communicator_can_do(signature) ? communicator() : nullptr;
}

std::string find_shared_device(const Team& team, const std::string& identity) {
  // NCCL takes ranks with different values of this to be on different hosts.
  const std::string host = variable("NCCL_HOSTID").value_or("");
  const auto all = team.job->exchange("devices/" + team.id, team.members,
                                      identity.empty() ? "" : text(identity, " ", host));
  std::map<std::string, std::vector<int>> users;
  for (int rank = 0; rank < team.size(); ++rank) {
    users[all[rank]].push_back(team.members[rank]);
  }
  for (const auto& [device, ranks] : users) {
    if (!device.empty() && ranks.size() > 1) {
      return text(rank_list(ranks), " share the device ", device.substr(0, device.find(' ')));
    }
  }
  return {};
}

}  // namespace isograd
