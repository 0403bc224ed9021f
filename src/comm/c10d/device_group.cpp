#include "comm/c10d/device_group.h"

#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <algorithm>
#include <cstdlib>
#include <thread>

#include "device/tensors.h"
#include "job/job.h"

namespace isograd {
namespace {

/// How long to wait before aborting a group that is closing. A device reports a call as ended while
/// its last data is still on the way, and an abort would cut that off.
constexpr Milliseconds kLinger{100};

BackendPtr connect(const GroupInfo& info, const ProcessGroupFactory& factory, c10::Device device) {
  request_launch_order();
  const StorePtr store = make_group_store(info, "device store");
  const auto backend = std::make_shared<BackendPtr>();
  const auto action = [=, &factory, rank = info.rank, size = info.size()] {
    const c10::DeviceGuard guard(device);
    *backend = factory.connect(store, rank, size, device, kProcessGroupTimeout);
  };
  set_up_library(info, factory.name(), action, kDeviceNewsDelay);
  info.job->exchange("device connected/" + info.id, info.members, "");
  return std::move(*backend);
}

}  // namespace

DeviceGroup::DeviceGroup(const GroupInfo& info, const ProcessGroupFactory& factory,
                         c10::Device device)
    : info_(info),
      name_(factory.name()),
      stream_(side_stream(device)),
      backend_(connect(info, factory, device)) {
  watchdog_.emplace(info, backend_, &factory);
}

// Aborts, because an orderly shutdown would wait for the other ranks without a limit.
DeviceGroup::~DeviceGroup() {
  watchdog_->stop();
  const bool failed = info_.job->status().failed();
  std::this_thread::sleep_for(info_.size() > 1 && !failed ? kLinger : Milliseconds(0));
  watchdog_->abort();
  if (failed) {
    // The group's destructor would join a thread that sleeps for a minute after an error.
    abandon(std::move(backend_));
  }
}

void DeviceGroup::launch(const GroupInfo& caller, const CollectiveCall& call,
                         c10::function_ref<void(c10d::Backend&)> enqueue) {
  try {
    watchdog_->launch(call, Deadline(caller.timeout.get()), current_stream(device()),
                      [&] { enqueue(*backend_); });
  } catch (const std::exception& error) {
    fail_in_library(caller, name_, call.name(), caller.members, error, kDeviceNewsDelay);
  }
}

void DeviceGroup::transfer(const GroupInfo& caller, Transfer::Direction direction,
                           const std::vector<at::Tensor>& tensors, int peer) {
  caller.job->status().check();
  const bool sends = direction == Transfer::Direction::Send;
  launch(caller, {.purpose = sends ? "a send" : "a receive"}, [&](c10d::Backend& backend) {
    // Outside such a batch, LibTorch may make another communicator for the pair of ranks.
    backend.startCoalescing();
    for (const at::Tensor& tensor : tensors) {
      std::vector<at::Tensor> bytes{as_bytes(tensor)};
      sends ? backend.send(bytes, peer, /*tag=*/0) : backend.recv(bytes, peer, /*tag=*/0);
    }
    // This waits on the current stream, not on the host.
    if (const auto work = backend.endCoalescing()) {
      work->wait();
    }
  });
}

void DeviceGroup::set_bucket_source(std::function<bool()> send_bucket) {
  const std::scoped_lock lock(mutex_);
  send_bucket_ = std::move(send_bucket);
}

void DeviceGroup::catch_up(std::int64_t collectives) {
  std::unique_lock lock(mutex_);
  const std::function<bool()> send_bucket = send_bucket_;
  lock.unlock();
  while (collectives_ < collectives && send_bucket && send_bucket()) {
  }
}

std::shared_ptr<DeviceGroup> DeviceGroups::find(const GroupInfo& info, c10::Device device) {
  std::shared_ptr<DeviceGroup> newest;
  {
    const std::scoped_lock lock(mutex_);
    for (auto [each, end] = by_members_.equal_range(info.members); each != end; ++each) {
      newest = each->second->device() == device ? each->second : newest;
    }
  }
  // Another rank may have changed its device since then.
  const std::string id = newest ? newest->id() : "";
  const auto ids = info.job->exchange("device group/" + info.id, info.members, id);
  return std::ranges::count(ids, id) == info.size() ? newest : nullptr;
}

void DeviceGroups::add(const GroupInfo& info, std::shared_ptr<DeviceGroup> group) {
  const std::scoped_lock lock(mutex_);
  by_members_.emplace(info.members, std::move(group));
}

void request_launch_order() {
  ::setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", /*overwrite=*/0);  // NOLINT(concurrency-mt-unsafe)
}

at::Tensor as_bytes(const at::Tensor& tensor) {
  return tensor.numel() == 0 ? at::empty({0}, tensor.options().dtype(at::kByte))
                             : alias_of(tensor).as_strided({tensor.numel()}, {1}).view(at::kByte);
}

}  // namespace isograd
