#include "comm/device_link.h"

#include <map>

#include "base/text.h"
#include "comm/c10d/device_group.h"
#include "comm/c10d/device_transport.h"
#include "device/streams.h"
#include "job/job.h"

namespace isograd {
namespace {

/// Collective. Returns why the ranks cannot all use a process group of `factory`, or an empty
/// string if they can.
std::string find_obstacle(const GroupInfo& info, c10::Device device,
                          const ProcessGroupFactory* factory, const std::string& why_none) {
  const auto reasons =
      info.job->exchange("drivers/" + info.id, info.members, factory == nullptr ? why_none : "");
  for (int rank = 0; rank < info.size(); ++rank) {
    if (!reasons[rank].empty()) {
      return text("on rank ", info.members[rank], ", ", reasons[rank]);
    }
  }
  const std::string shared = find_shared_device(info, factory->identify(device));
  return shared.empty() ? "" : text(shared, ", which ", factory->name(), " does not allow");
}

/// Collective. Null if the ranks cannot have one.
std::shared_ptr<DeviceGroup> group_for(DeviceGroups& groups, const GroupInfo& info,
                                       c10::Device device) {
  if (std::shared_ptr<DeviceGroup> existing = groups.find(info, device)) {
    return existing;
  }
  std::string why_none;
  const ProcessGroupFactory* factory = find_factory(device.type(), why_none);
  if (const std::string obstacle = find_obstacle(info, device, factory, why_none);
      !obstacle.empty()) {
    if (info.rank == 0 && info.size() > 1) {
      warn(text(obstacle, ". ", device.type(),
                " tensors fall back to the host: shared memory on one host, Gloo between hosts."));
    }
    return nullptr;
  }
  auto group = std::make_shared<DeviceGroup>(info, *factory, device);
  groups.add(info, group);
  return group;
}

}  // namespace

DeviceLink::DeviceLink(const JobContext& context, const GroupInfo& info, c10::Device device)
    : device_(device) {
  if (!has_streams(device)) {
    return;
  }
  // Exact sums go through the host, because a device's library does not add in rank order.
  if (!context.settings.exact && context.settings.transport != TransportChoice::Gloo) {
    group_ = group_for(*context.device_groups, info, device);
  }
  stream_ = group_ ? group_->stream() : side_stream(device);
  transport_ = group_ ? make_device_transport(info, *group_) : nullptr;
}

DeviceLink::~DeviceLink() = default;

Transport* DeviceLink::transport_for(const Signature& signature) const {
  return device_transport_can_do(signature) ? transport_.get() : nullptr;
}

std::string find_shared_device(const GroupInfo& info, const std::string& identity) {
  // NCCL takes ranks with different values of this to be on different hosts.
  const std::string host = variable("NCCL_HOSTID").value_or("");
  const auto all = info.job->exchange("devices/" + info.id, info.members,
                                      identity.empty() ? "" : text(identity, " ", host));
  std::map<std::string, std::vector<int>> users;
  for (int rank = 0; rank < info.size(); ++rank) {
    users[all[rank]].push_back(info.members[rank]);
  }
  for (const auto& [device, ranks] : users) {
    if (!device.empty() && ranks.size() > 1) {
      return text(rank_list(ranks), " share the device ", device.substr(0, device.find(' ')));
    }
  }
  return {};
}

}  // namespace isograd
