#pragma once

#include <c10/util/FunctionRef.h>
#include <isograd/group.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/settings.h"
#include "comm/call_queue.h"
#include "comm/device_link.h"
#include "comm/operation.h"
#include "comm/p2p.h"
#include "job/job.h"
#include "job/rendezvous.h"

namespace isograd {

class Communicator;
class ShmHost;

/// What all communicators of a job share.
struct JobContext {
  Settings settings;
  std::shared_ptr<Job> job;
  std::shared_ptr<ShmHost> host;
};

/// Performs collectives as parts of one call on a communicator.
class CallScope {
 public:
  CallScope(Communicator& comm, std::uint64_t number, const char* purpose)
      : comm_(comm), number_(number), purpose_(purpose) {}

  [[nodiscard]] const GroupInfo& info() const;
  /// Returns when the result can be used on the current stream.
  void perform(const Operation& operation) const;

  /// For a call that goes to the CPU's transport directly, if it takes pieces.
  [[nodiscard]] PiecewiseTransport* piecewise() const;
  [[nodiscard]] CollectiveCall call(const Operation& operation) const {
    return {operation.signature, number_, purpose_};
  }

 private:
  Communicator& comm_;
  std::uint64_t number_;
  const char* purpose_;
};

/// An ordered stream of calls among some ranks: what a `Group` is a handle to. Calls on different
/// communicators do not wait for each other. Thread-safe.
class Communicator {
 public:
  /// Collective. Starts a job, and returns the communicator of all its ranks.
  static std::shared_ptr<Communicator> start_job(int rank, int size, const RendezvousPoint& point,
                                                 const Settings& settings);
  /// Collective over `members`, which are ranks of the job. No other communicator of theirs may
  /// have `id`.
  static std::shared_ptr<Communicator> open(const JobContext& context, std::string id,
                                            std::vector<int> members, Milliseconds timeout);

  Communicator(JobContext context, GroupInfo info);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  /// Gives pending collectives and sends some time to end, because other ranks count on them.
  ~Communicator();

  [[nodiscard]] const JobContext& context() const { return context_; }
  [[nodiscard]] const GroupInfo& info() const { return info_; }
  [[nodiscard]] Job& job() const { return *context_.job; }
  [[nodiscard]] std::string_view transport_name() const { return transport_->name(); }
  /// Null until a collective has had tensors on a device.
  [[nodiscard]] const DeviceLink* device_link() const { return link_.load(); }
  /// Null unless the transport can find them at little cost.
  [[nodiscard]] NonFiniteDetector* detector() const { return transport_->detector(); }
  [[nodiscard]] at::Tensor allocate(std::int64_t count, at::ScalarType dtype) const;

  /// Collective. As `Group::split`.
  std::shared_ptr<Communicator> split(int color, int key);
  /// Collective. Another communicator over the same ranks.
  std::shared_ptr<Communicator> duplicate();

  void run(const Operation& operation, const char* purpose = nullptr);
  /// A call that a device carries is launched here, so that launches keep the program's order.
  /// Only the communicator's first call on a device blocks.
  CompletionPtr start(Operation operation, const char* purpose = nullptr);
  /// A call made of several collectives. Messages name it `purpose`, which must be a literal. If
  /// `task` throws, the job fails, since the ranks may then be out of step. One that is started
  /// takes only CPU tensors.
  void run(const char* purpose, c10::function_ref<void(const CallScope&)> task);
  CompletionPtr start(const char* purpose, std::function<void(const CallScope&)> task);

  /// Returns the other rank.
  int run_transfer(Transfer::Direction direction, const at::Tensor& tensor, int peer, int tag);
  CompletionPtr start_transfer(Transfer::Direction direction, const at::Tensor& tensor, int peer,
                               int tag);

 private:
  friend class CallScope;

  void connect();
  /// The call goes by `purpose`, or by its kind if that is null.
  CollectiveCall count_call(const char* purpose,
                            const Signature& signature = {.kind = CollectiveKind::SplitGroup});
  void run(const CollectiveCall& call, c10::function_ref<void(const CallScope&)> task);
  CompletionPtr enqueue(const CollectiveCall& call, std::function<void(const CallScope&)> task);
  void execute(const CollectiveCall& call, c10::function_ref<void(const CallScope&)> task);
  /// Makes the link for `operation` if there is none, in a call of its own.
  const DeviceLink& link_for(const Operation& operation, const char* purpose);
  /// The same, as a part of `call`.
  const DeviceLink& link_for(const Operation& operation, const CollectiveCall& call);
  /// These start a call on the link's stream, which is current: on the device, or through the host.
  CompletionPtr launch(const Operation& operation, const DeviceLink& link,
                       const CollectiveCall& call);
  CompletionPtr stage(const Operation& operation, const DeviceLink& link,
                      const CollectiveCall& call);
  void drain();

  const Origin origin_;
  const JobContext context_;
  /// Shared with completions, which may outlive the communicator.
  const std::shared_ptr<const GroupInfo> shared_info_;
  const GroupInfo& info_;
  CallCounters counters_;
  std::unique_ptr<Transport> transport_;
  std::atomic<std::uint64_t> children_{0};
  std::unique_ptr<const DeviceLink> owned_link_;
  std::atomic<const DeviceLink*> link_{nullptr};
  // These have threads, which use the members above.
  std::optional<P2P> p2p_;
  CallQueue queue_;
  std::optional<AtExit> at_exit_;
};

/// The library's way into the public handles.
struct Internals {
  static Group group(std::shared_ptr<Communicator> comm) { return Group(std::move(comm)); }
  static const std::shared_ptr<Communicator>& comm(const Group& group) { return group.comm_; }
  static Work work(CompletionPtr completion) { return Work(std::move(completion)); }
};

}  // namespace isograd
