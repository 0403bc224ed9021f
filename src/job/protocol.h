#pragma once

#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "job/heartbeat.h"
#include "job/links.h"
#include "job/messages.h"
#include "job/monitor.h"

namespace isograd {

/// A monitor's state and handlers, which belong to the links' thread. `status` is shared.
class Monitor::Protocol {
 public:
  using Values = std::vector<std::string>;

  Protocol(int rank, int size, std::string token, const std::string& address);

  // protocol.cpp: membership, failures, and the election of the coordinator.
  void attach(const Endpoint& coordinator, std::shared_ptr<std::promise<bool>> admitted);
  [[nodiscard]] std::vector<int> unattached() const;
  void begin(Roster roster);
  void spread(const Failure& failure);
  void say_goodbye();

  // protocol_exchange.cpp: the all-gather of text.
  void exchange(const std::string& key, const std::vector<int>& members, const std::string& value,
                std::shared_ptr<std::promise<Values>> result);

  // protocol_watch.cpp: ranks that are blocked, late or silent.
  void report(const std::optional<BlockedThread>& blocked_thread);
  void report_overdue(const WaitTarget& target, double seconds);
  void announce(const std::string& key, const std::string& warning);

  Status status;
  const std::string address;
  std::once_flag left;

 private:
  struct PendingExchange {
    Json message;
    std::shared_ptr<std::promise<Values>> result;
  };
  /// The coordinator's search for the ranks that a call waits for.
  struct LateRankQuery {
    Json question;
    std::map<int, Json> answers;
  };

  void dial(int rank, const Endpoint& endpoint);
  void send(int rank, const Json& message);
  void send_to_all(const Json& message);
  void receive(LinkId id, const std::string& raw);
  void greet(LinkId id, const Json& hello);
  void handle(int sender, const Json& message);
  void fail(const Failure& failure);
  void answer_attach(bool admitted);
  void lose(LinkId id);
  void depart(int rank, Presence how);
  void pass_on_departures();
  void elect();

  void collect(int sender, const Json& contribution);
  void relay(Json message);

  void beat();
  void note_blocked(int sender, const Json& message);
  void ask_who_is_late(int waiter, const Json& message);
  void answer(const Json& question);
  void warn_of_late_ranks(const std::string& key);
  [[nodiscard]] std::string describe(const std::vector<int>& ranks) const;

  const int rank_;
  const int size_;
  const std::string token_;
  int coordinator_ = 0;
  bool leaving_ = false;
  /// Both are empty until `begin`.
  Roster roster_;
  std::optional<Heartbeat> heartbeat_;
  /// Until `begin`, the endpoints of the ranks that have attached.
  std::map<int, Endpoint> greeted_;
  /// Two ranks that dial each other at once have two links, and send on the first.
  std::map<LinkId, int> rank_of_;
  std::map<int, LinkId> link_of_;
  std::set<LinkId> unanswered_;
  std::shared_ptr<std::promise<bool>> admitted_;
  std::map<std::string, PendingExchange> exchanges_;
  std::set<std::string> announced_;
  Json failure_;
  Json report_;

  // Used only while this rank is the coordinator.
  /// The contributions to unfinished exchanges, by key and by position among the members. Each is a
  /// rank and its value.
  std::map<std::string, std::map<int, std::pair<int, std::string>>> collected_;
  std::map<int, BlockedThread> blocked_;
  std::map<std::string, LateRankQuery> queries_;
  /// The departures that have yet to be passed on.
  std::set<int> unsent_departures_;

 public:
  /// Last, because its thread uses the rest.
  Links links;
};

}  // namespace isograd
