#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "comm/c10d/watchdog.h"
#include "comm/transfer.h"

namespace isograd {

/// A process group for one device of each rank, such as an NCCL communicator. All communicators
/// over the same ranks share one. It pairs the ranks' calls by their order alone, so all ranks must
/// launch them in one order, whichever communicators they belong to. Thread-safe.
class DeviceGroup {
 public:
  /// Collective.
  DeviceGroup(const GroupInfo& info, const ProcessGroupFactory& factory, c10::Device device);
  DeviceGroup(const DeviceGroup&) = delete;
  DeviceGroup& operator=(const DeviceGroup&) = delete;
  ~DeviceGroup();

  /// The same on all of its ranks.
  [[nodiscard]] const std::string& id() const { return info_.id; }
  [[nodiscard]] const char* name() const { return name_; }
  [[nodiscard]] c10::Device device() const { return stream_.device(); }
  /// Where asynchronous calls run.
  [[nodiscard]] c10::Stream stream() const { return stream_; }

  /// Has `enqueue` put `call` on the current stream, and watches it there. `caller` gives the
  /// time-out. Fails the job if the library throws.
  void launch(const GroupInfo& caller, const CollectiveCall& call,
              c10::function_ref<void(c10d::Backend&)> enqueue);
  /// Launches the sends or the receives of contiguous `tensors`. They hold up the stream, and may
  /// hold up the host, until `peer` has launched the opposite.
  void transfer(const GroupInfo& caller, Transfer::Direction direction,
                const std::vector<at::Tensor>& tensors, int peer);

  /// How many collectives this rank has launched. The ranks compare this with each call.
  [[nodiscard]] std::int64_t collectives() const { return collectives_; }
  void count_collective() { ++collectives_; }
  /// Gradient buckets leave when they are full, which may be sooner on another rank. `send_bucket`
  /// launches this rank's next one, full or not, and returns false if there is none.
  void set_bucket_source(std::function<bool()> send_bucket);
  /// Sends buckets until this rank has launched as many `collectives`, or has none left.
  void catch_up(std::int64_t collectives);

 private:
  const GroupInfo info_;
  const char* name_;
  const c10::Stream stream_;
  BackendPtr backend_;
  std::optional<Watchdog> watchdog_;
  std::atomic<std::int64_t> collectives_{0};
  std::mutex mutex_;
  std::function<bool()> send_bucket_;
};

/// A job's device groups. They last until the job ends, since closing one may wait for the other
/// ranks, and those may drop their wrappers at any time. Thread-safe.
class DeviceGroups {
 public:
  /// Collective. The group that these ranks have for their devices, or null on all of them.
  std::shared_ptr<DeviceGroup> find(const GroupInfo& info, c10::Device device);
  void add(const GroupInfo& info, std::shared_ptr<DeviceGroup> group);

 private:
  std::mutex mutex_;
  std::multimap<std::vector<int>, std::shared_ptr<DeviceGroup>> by_members_;
};

/// Has NCCL start the kernels of different communicators in the order of their launch, unless the
/// user has chosen otherwise. Without that, two ranks whose devices each have room for only one may
/// start different ones, and wait for ever. It must come before NCCL's first call.
void request_launch_order();

/// The bytes of a contiguous tensor. Libraries get those, so that they need not know every dtype.
at::Tensor as_bytes(const at::Tensor& tensor);

}  // namespace isograd
