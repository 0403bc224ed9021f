#pragma once

#include <c10/util/FunctionRef.h>
#include <isograd/group.h>

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/process.h"
#include "comm/call_scope.h"
#include "comm/completion.h"
#include "comm/job_context.h"
#include "comm/operation.h"
#include "comm/transfer.h"

namespace isograd {

class CallCounters;
class CallSequencer;
class DeviceGroup;
class DeviceLink;
class NonFiniteDetector;
class P2P;

/// What a `Group` is a handle to: some ranks, and one ordered sequence of collectives among them.
/// Calls on different communicators do not wait for each other. Thread-safe.
///
/// It only owns and connects its parts: the `Transport` that `select_transports` has chosen, a
/// `CallSequencer` for the order of calls, a `DeviceRouter` for tensors on devices, and a `P2P`.
class Communicator {
 public:
  /// Collective over `members`, which are ranks of the job. No other communicator of theirs may
  /// have `id`. `start_job` makes a job's first communicator.
  static std::shared_ptr<Communicator> open(const JobContext& context, std::string id,
                                            std::vector<int> members, SharedTimeout timeout);

  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  /// Gives pending collectives and sends some time to end, because other ranks count on them.
  ~Communicator();

  [[nodiscard]] const JobContext& context() const { return context_; }
  [[nodiscard]] const GroupInfo& info() const { return *info_; }
  [[nodiscard]] Job& job() const { return *context_.job; }
  [[nodiscard]] std::string_view transport_name() const;
  /// Whether the ranks read each other's CPU tensors in place, if those lie in shared memory.
  [[nodiscard]] bool reads_in_place() const;
  /// Null until a collective has had tensors on a device.
  [[nodiscard]] const DeviceLink* device_link() const;
  /// The same, and null also if the device's tensors go through the host.
  [[nodiscard]] DeviceGroup* device_group() const;
  /// Collective. Sets the link to `device` up now, and not in the first call that needs it.
  void link_device(c10::Device device);
  /// Finds non-finite values during a reduction. Null if this transport cannot.
  [[nodiscard]] NonFiniteDetector* detector() const;
  /// Local. A flat CPU tensor in the memory that `all_reduce` is fastest on.
  [[nodiscard]] at::Tensor allocate(std::int64_t count, at::ScalarType dtype) const;

  /// Collective. As `Group::split`.
  std::shared_ptr<Communicator> split(int color, int key);
  /// Collective. Another communicator over the same ranks, with an order of calls of its own. The
  /// two share their time-out.
  std::shared_ptr<Communicator> duplicate();
  /// Collective the first time. A duplicate that this communicator keeps, for a thread that makes
  /// collective calls beside the program's.
  std::shared_ptr<Communicator> background();
  /// Collective over the grid the first time. A `grid_of` this and `outer` that this one keeps.
  std::shared_ptr<Communicator> grid_with(const std::shared_ptr<Communicator>& outer);

  /// Performs a collective, after all earlier ones. `purpose` names it in messages. It must be a
  /// literal, or null for a call that the user has made.
  void run(const Operation& operation, const char* purpose = nullptr);
  /// As `run`, but returns at once, except for the communicator's first call on a device. A call
  /// on a device's transport is launched on this thread, so launches keep the program's order.
  CompletionPtr start(Operation operation, const char* purpose = nullptr);

  /// One call made of several collectives, which `task` performs. If `task` throws, the job fails,
  /// since the ranks may then be at different points. With `start`, it may use only CPU tensors.
  void run(const char* purpose, c10::function_ref<void(const CallScope&)> task);
  CompletionPtr start(const char* purpose, std::function<void(const CallScope&)> task);

  /// A send or a receive, which does not wait for collectives. Returns the other rank.
  int run_transfer(Transfer::Direction direction, const at::Tensor& tensor, int peer, int tag);
  CompletionPtr start_transfer(Transfer::Direction direction, const at::Tensor& tensor, int peer,
                               int tag);

 private:
  Communicator(JobContext context, GroupInfo info);
  void drain();

  const Origin origin_;
  const JobContext context_;
  const std::shared_ptr<const GroupInfo> info_;
  /// How many communicators have been made from this one, which gives each its id.
  std::atomic<std::uint64_t> children_{0};
  std::mutex kept_mutex_;
  std::shared_ptr<Communicator> background_;
  /// By their outer communicator.
  std::map<std::weak_ptr<Communicator>, std::shared_ptr<Communicator>, std::owner_less<>> grids_;

  // Each of these may use those above it from a thread of its own.
  const std::unique_ptr<CallCounters> counters_;
  std::unique_ptr<Transport> transport_;
  std::unique_ptr<DeviceRouter> router_;
  std::unique_ptr<P2P> p2p_;
  std::unique_ptr<CallSequencer> sequencer_;
  std::optional<AtExit> at_exit_;
};

/// Gives the library access to what the public handles wrap.
struct Internals {
  static Group group(std::shared_ptr<Communicator> comm) { return Group(std::move(comm)); }
  static const std::shared_ptr<Communicator>& comm(const Group& group) { return group.comm_; }
  static Work work(CompletionPtr completion) { return Work(std::move(completion)); }
};

}  // namespace isograd
