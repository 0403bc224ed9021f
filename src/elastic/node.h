#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "elastic/membership.h"
#include "job/links.h"
#include "job/messages.h"
#include "rpc/handshake.h"

namespace isograd::elastic {

/// What the job publishes for processes that want to join. It holds nothing secret.
struct Notice {
  /// Random, and the same for as long as the job runs.
  std::string job;
  /// How many processes the job has had.
  std::uint64_t processes = 0;
  std::vector<Member> members;

  [[nodiscard]] std::string encode() const;
  /// Nothing for a text that `encode` would not return.
  static std::optional<Notice> decode(const std::string& encoded);
};

std::string encode(const Member& member);
Member decode_member(const std::string& encoded);

/// Runs a `Membership` on a thread of its own, over TCP, and lets joiners in. Thread-safe.
///
/// A joiner *knocks* at every member. Both prove that they know the secret, as RPC's workers do,
/// and the member compares their descriptions. The joiner then waits until a member admits it.
///
/// Once a member has said goodbye, the run may be ending, and a process that knocks may belong to
/// the next job at the same address. It is *put off* until the run ends or begins a step.
class Node {
 public:
  struct Credentials {
    std::string secret;
    /// The model and the settings, in lines that must be equal.
    std::vector<std::string> description;
  };
  struct State {
    /// Empty until this process is a member.
    View view;
    std::uint64_t digest = 0;
    bool is_installed = false;
    std::uint16_t port = 0;
    std::optional<Membership::Ending> ending;
    bool has_left_last = false;
    /// The job's name in its notices, and what its members know each other by.
    std::string job;
    std::string token;
    bool has_waiting_joiner = false;
    // For a joiner.
    int open_knocks = 0;
    /// Whether any member has accepted its knock, has put it off, or could not be reached.
    bool was_accepted = false;
    bool was_put_off = false;
    bool had_no_answer = false;
    /// Why the job will not take it.
    std::string refusal;
  };

  /// Both run on the node's thread.
  struct Handlers {
    /// The view has changed, or the membership has ended.
    std::function<void(const State&)> changed;
    /// The view's `departures` have grown to this number, or to the largest if the membership has
    /// ended. The process that leaves hears no answer before this has returned.
    std::function<void(std::size_t)> departed;
  };

  Node(const std::string& address, Milliseconds limit, Credentials credentials, Handlers handlers);
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  /// Closes the port, so the others take this process for dead unless it has left.
  ~Node();

  [[nodiscard]] const Member& self() const { return self_; }
  [[nodiscard]] ProcessId id() const { return id_; }
  /// Call one of these two, once. Each founder passes the same arguments but for its rank.
  void found(const std::vector<Member>& founders, int rank, std::string job, std::string token);
  void knock(const Notice& notice);

  /// These take effect on the node's thread. The last three are those of `Membership`.
  void admit_waiting();
  /// The run goes on after so many `departures`.
  void go_on(std::size_t departures);
  void renew(std::uint64_t digest);
  void offer_port(std::uint64_t digest, std::uint16_t port);
  void leave(std::int64_t finished_calls, const Failure& failure);

  /// Waits until `holds` or for `limit`, and returns the state then.
  State await(Milliseconds limit, const std::function<bool(const State&)>& holds) const;
  /// Calls `read` with the state, under a lock.
  template <typename Read>
  auto read(Read read) const {
    const std::scoped_lock lock(mutex_);
    return read(state_);
  }

 private:
  /// A link on which a joiner knocks, at either end.
  struct Knock {
    rpc::Nonce challenge{};
    rpc::Hello hello;
    bool is_proven = false;
    /// At the member: the joiner's last message, while it is put off.
    std::optional<Json> request;
    /// At the member, once it has accepted the joiner.
    std::optional<std::pair<ProcessId, Member>> joiner;
  };

  // All of these belong to the links' thread.

  // node.cpp: the membership's messages and ticks.
  void start(const View& first, Membership::Start start);
  void tick();
  void post(std::function<void(Membership&)> event);
  void receive(LinkId link, const std::string& raw);
  void take_gossip(const Gossip& gossip);
  void lose(LinkId link);
  void refused(LinkId link);
  LinkId link_to(ProcessId peer, const Endpoint& endpoint);
  void watch_next_neighbour();
  void count_departures();
  /// Sends the membership's outbox, and publishes the state.
  void flush();

  // node_admission.cpp
  void answer_knock(LinkId link, const Json& message);
  void answer_request(LinkId link, Knock& knock, const Json& request);
  void continue_knock(LinkId link, const Json& message);
  void close_knocks();
  [[nodiscard]] rpc::Hmac proof(rpc::HandshakeRole role, const Knock& knock) const;

  const Milliseconds limit_;
  const Credentials credentials_;
  const Handlers handlers_;
  Member self_;
  ProcessId id_ = 0;

  std::optional<Membership> membership_;
  /// What `flush` publishes, apart from the view.
  State next_;
  /// Knocks are put off while the first is larger.
  std::size_t departures_ = 0;
  std::size_t outlived_departures_ = 0;
  /// Gossip goes out on links that this process has dialled, and comes in on the others'.
  std::map<ProcessId, LinkId> outgoing_;
  std::map<LinkId, ProcessId> incoming_;
  /// How often each peer has been dialled again since the last tick.
  std::map<ProcessId, int> redials_;
  std::map<LinkId, Knock> own_knocks_;
  std::map<LinkId, Knock> others_knocks_;

  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  State state_;
  /// Last, because their threads use the rest.
  Links links_;
  Lifeline lifeline_;
};

}  // namespace isograd::elastic
