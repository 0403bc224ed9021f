#pragma once

#include <isograd/init.h>

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/settings.h"
#include "elastic/beacon.h"
#include "elastic/node.h"
#include "job/rendezvous.h"

namespace isograd {
class Communicator;
}

namespace isograd::elastic {

/// The jobs that an elastic run consists of, one after another. Each *generation* is an ordinary
/// `Job` of the members of one installed view, and its first failure ends it. One thread at a time.
class Generations {
 public:
  /// Starts the run together with the other founders, or waits until a running one admits this
  /// process. A joiner has no generation until `advance`. All must have the same `description`.
  Generations(const InitOptions& options, std::vector<std::string> description);
  Generations(const Generations&) = delete;
  Generations& operator=(const Generations&) = delete;
  ~Generations();

  [[nodiscard]] const Settings& settings() const { return settings_; }
  /// Null between two generations.
  [[nodiscard]] const std::shared_ptr<Communicator>& comm() const { return comm_; }
  /// By rank.
  [[nodiscard]] std::vector<Member> members() const;
  /// Whether there is a generation that has not failed, and that still has the right members.
  [[nodiscard]] bool is_current() const;

  /// While `is_busy`, a change of the members fails the generation at once. At other times that
  /// could break a call of the program's for which a rank had stayed long enough.
  void set_busy(bool is_busy);
  /// Fails the generation on all of its ranks, and leaves it.
  void end();
  /// Collective over the next generation, which it starts. Throws a `PeerError` if this process can
  /// be in none. Returns false instead if a member has left after finishing `calls` or more.
  bool advance(std::int64_t calls);

  [[nodiscard]] bool has_waiting_joiner() const;
  void admit_waiting() { node_->admit_waiting(); }
  /// Gives the news of an admission a moment to come, so that no generation starts without it.
  void await_change() const;
  /// Who has gone and come since the last `announce`, for a message. Empty if nobody has.
  [[nodiscard]] std::string describe_changes() const;
  [[nodiscard]] std::size_t losses() const { return view_.lost.size(); }
  /// Whether the run has ever lost a member that may still be running.
  [[nodiscard]] bool has_dropped_any() const;
  /// For a generation that has recovered: tells the launcher and future joiners of its members.
  void announce();
  /// For the beginning of a step, which shows that the run goes on without those that have left.
  void go_on();
  /// Leaves the run for good, after finishing so many of the trainer's calls.
  void leave(std::int64_t finished_calls);
  /// Has `leave` end the run on all ranks. They would otherwise go on without this one.
  void condemn(Failure failure) { failure_ = std::move(failure); }

 private:
  enum class Answer : std::uint8_t { Admitted, PutOff, NoJob, Ended, Silent };

  void start_or_join();
  [[nodiscard]] bool may_start(bool is_unsure) const;
  void found(const RendezvousPoint& point, const Deadline& deadline);
  Answer knock(const Notice& notice, const Deadline& deadline);
  void make_node(const std::string& address);

  Node::State await_view(std::int64_t calls, const Deadline& deadline);
  std::shared_ptr<Monitor> meet(const Node::State& state, int rank, const Deadline& deadline);
  void on_change(const Node::State& state);
  [[nodiscard]] std::string describe_changes(const View& now) const;

  const Settings settings_;
  const Placement placement_;
  std::vector<std::string> description_;
  /// Keeps one timeline going through all generations.
  std::shared_ptr<void> recording_;
  std::shared_ptr<Communicator> comm_;
  View view_;
  View announced_;
  Failure failure_;
  std::size_t outlived_departures_ = 0;
  /// What the launcher has yet to hear.
  std::map<LaunchEvent, std::vector<std::string>> untold_;

  /// Guards what `on_change` uses.
  mutable std::mutex mutex_;
  std::uint64_t digest_ = 0;
  bool is_busy_ = false;
  /// Every member that this process has known, until it has told the launcher of its loss.
  std::map<ProcessId, std::string> launch_ids_;
  /// Of the generation that runs or is being started.
  std::weak_ptr<Monitor> monitor_;
  std::unique_ptr<Beacon> beacon_;
  /// Last, because its thread uses the rest.
  std::unique_ptr<Node> node_;
};

}  // namespace isograd::elastic
