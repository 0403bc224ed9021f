#pragma once

#include <c10/util/FunctionRef.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>

#include "base/process.h"
#include "comm/c10d/library.h"
#include "comm/c10d/process_group_factory.h"
#include "device/streams.h"

namespace isograd {

/// Aborts an accelerator's process group whose calls can no longer end. A device that waits for a
/// dead rank would otherwise hang every thread that waits for the device. Thread-safe.
class Watchdog {
 public:
  /// `info`'s job must outlive this. `factory` has made the group, and all of the group's calls are
  /// made through `launch`. It is null for a group that torch.distributed calls directly, for which
  /// the watchdog only watches the job and the peers.
  Watchdog(GroupInfo info, BackendPtr backend, const ProcessGroupFactory* factory);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

  /// Runs `enqueue`, which puts `call` on `stream`, and watches the call until it has ended there.
  void launch(const CollectiveCall& call, Deadline deadline, c10::Stream stream,
              c10::function_ref<void()> enqueue);
  /// Gives the device some time to end the calls, because other ranks count on them, and stops.
  void stop();
  /// Aborts the group, unless that has happened. An abort may wait for the other ranks, so after a
  /// while this leaves it to a thread of its own.
  void abort() noexcept;

 private:
  struct Pending {
    CollectiveCall call;
    Deadline deadline;
    /// Null while the host is still inside the launch, where it may be waiting for other ranks.
    EventPtr end;
  };

  void watch();
  void drop_ended_calls();
  /// Throws the job's failure if the pending calls cannot end.
  void check(std::unique_lock<std::mutex>& lock);

  const GroupInfo info_;
  const BackendPtr backend_;
  const ProcessGroupFactory* const factory_;
  PeerWatch peer_watch_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::shared_ptr<Pending>> pending_;
  std::optional<Deadline> closing_;
  std::atomic<bool> aborted_{false};
  std::once_flag joined_;
  std::thread thread_;
  std::optional<AtExit> at_exit_;
};

}  // namespace isograd
