#pragma once

#include <atomic>
#include <memory>
#include <utility>

#include "comm/completion.h"
#include "comm/device_link.h"
#include "comm/job_context.h"
#include "comm/operation.h"

namespace isograd {

class CallSequencer;

/// Sends each collective the way that its tensors' device requires:
///
/// - CPU tensors go to the host's transport.
/// - A device's tensors go to that device's transport, such as NCCL, if it has one for the call.
///   The signatures, and the order of the launches, are still compared on the host.
/// - Otherwise they are staged: copied to the host, sent through its transport, and copied back.
///
/// The first collective on a device sets up the `DeviceLink`. Thread-safe.
class DeviceRouter {
 public:
  /// The arguments must outlive this.
  DeviceRouter(const JobContext& context, const GroupInfo& info, Transport& host)
      : context_(context), info_(info), host_(host) {}

  [[nodiscard]] const GroupInfo& info() const { return info_; }
  [[nodiscard]] Transport& host() const { return host_; }
  /// Null until a collective has had tensors on a device.
  [[nodiscard]] const DeviceLink* link() const { return link_.load(); }

  /// Performs `operation` within a call that the sequencer is running. Returns when the result can
  /// be used on the current stream.
  void perform(const Operation& operation, const CollectiveCall& call) {
    if (operation.device().is_cpu()) {
      operation.perform(host_, info_, call);
    } else {
      perform_for_device(operation, call);
    }
  }

  /// Returns the link for `operation`'s device, which a blocking call of its own sets up the first
  /// time. Throws a `UsageError` if the link is for another device.
  const DeviceLink& connect(CallSequencer& sequencer, const Operation& operation,
                            const char* purpose);

  /// Starts a collective on a device's tensors as the sequencer's next call, on the link's stream.
  CompletionPtr start(CallSequencer& sequencer, const Operation& operation, const char* purpose);

 private:
  void perform_for_device(const Operation& operation, const CollectiveCall& call);
  /// Collective. Sets the link up as a part of `call`, unless it exists.
  void make_link(const Operation& operation, const CollectiveCall& call);
  [[nodiscard]] const DeviceLink& checked_link(const Operation& operation) const;

  /// Collective. The least and the most of the ranks' `launches`.
  std::pair<std::int64_t, std::int64_t> compare_launches(const CollectiveCall& call,
                                                         std::int64_t launches) const;
  /// Collective. Fails the job unless `call` follows as many `launches` on every rank.
  void check_launch_order(const CollectiveCall& call, std::int64_t launches) const;

  /// These two need the link's stream to be the current one.
  CompletionPtr launch_on_device(CallSequencer& sequencer, const Operation& operation,
                                 const CollectiveCall& call);
  CompletionPtr start_through_host(CallSequencer& sequencer, const Operation& operation,
                                   const CollectiveCall& call);

  const JobContext& context_;
  const GroupInfo& info_;
  Transport& host_;
  /// Written once, inside a call. Other threads read it through `link_`.
  std::unique_ptr<const DeviceLink> owned_link_;
  std::atomic<const DeviceLink*> link_{nullptr};
};

}  // namespace isograd
