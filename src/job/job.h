#pragma once

#include <atomic>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "base/deadline.h"
#include "base/process.h"
#include "base/settings.h"
#include "compat/autograd_threads.h"
#include "job/monitor.h"

namespace isograd {

class CallCounters;

/// How long the monitor's message about a failure or a departure may arrive after a transport has
/// seen the effects.
inline constexpr Milliseconds kNewsDelay{1000};

/// One rank's view of the processes that started together: who they are, which have gone, and the
/// first failure. Thread-safe.
class Job {
 public:
  /// Collective. `monitor` comes from `rendezvous`, and is null in a world of one.
  Job(int rank, int size, std::shared_ptr<Monitor> monitor, const Settings& settings);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job() { leave(); }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return static_cast<int>(hosts_.size()); }
  [[nodiscard]] std::vector<int> everyone() const;
  /// The ranks of this host, with this one, in order.
  [[nodiscard]] const std::vector<int>& neighbours() const { return neighbours_; }
  /// How many cores the ranks of this host have between them.
  [[nodiscard]] int host_cores() const { return host_cores_; }
  /// The address at which the other ranks reach this one.
  [[nodiscard]] std::string address() const;

  /// An all-gather of text through the monitor, which works before any transport does. Collective
  /// over `members`, with a `key` that no other exchange in progress has. It is slow, and meant for
  /// setting up transports.
  std::vector<std::string> exchange(const std::string& key, const std::vector<int>& members,
                                    const std::string& value);

  [[nodiscard]] const Status& status() const { return monitor_ ? monitor_->status() : solo_; }
  /// Fails the job on all ranks, and throws its first failure, which may be an earlier one.
  [[noreturn]] void fail(Fault fault, std::string message);
  /// As `fail`, but returns the first failure instead of throwing it.
  std::exception_ptr give_up(Fault fault, std::string message) noexcept;
  /// As `fail`, for a call that cannot end because `rank` has left the job or the group.
  [[noreturn]] void fail_without(int rank, const std::string& call);
  /// As `Monitor::announce`.
  void announce(std::string key, std::string warning);
  /// As `Monitor::leave`. The destructor and the process's exit do this too.
  void leave();

 private:
  friend class CallCounters;
  friend class Wait;

  /// Collective. Tells every rank the others' addresses, hosts and CPUs.
  void introduce();
  std::optional<LastCall> last_call_if_behind(const WaitTarget& target, int waiter);
  void report_blocked(WaitTarget target);

  const int rank_;
  const Milliseconds timeout_;
  const Milliseconds peer_timeout_;
  std::shared_ptr<Monitor> monitor_;
  Status solo_{1};
  std::vector<std::string> hosts_;
  std::vector<int> neighbours_;
  int host_cores_ = 1;
  std::mutex counters_mutex_;
  std::set<const CallCounters*> counters_;
  AtExit at_exit_;
};

/// Counts the calls that this rank starts on one communicator, to find deadlocks and late ranks.
/// Thread-safe.
class CallCounters {
 public:
  CallCounters(Job& job, std::string comm);
  CallCounters(const CallCounters&) = delete;
  CallCounters& operator=(const CallCounters&) = delete;
  ~CallCounters();

  /// Returns the call's number, from 1. `name` must be a literal.
  std::uint64_t count_collective(const char* name);
  /// These take ranks of the job.
  void count_send(int receiver);
  void count_receive(std::span<const int> possible_senders);

 private:
  friend class Job;

  /// Remembers the latest call and the thread that made it. Needs the lock.
  void note(const char* name);

  Job& job_;
  const std::string comm_;
  mutable std::mutex mutex_;
  Progress progress_;
  std::thread::id user_ = acting_thread();
  const char* last_name_ = "the set-up of a group";
  Clock::time_point last_time_ = Clock::now();
};

}  // namespace isograd
