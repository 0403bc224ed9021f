#pragma once

// Decides which processes form a job's next generation.
//
// Each process has a `View`, and gossips it to all others. Views only grow: a process that any
// member has lost is lost for all, for good. A process is *ready* for its view if that has a quorum
// of every view that may be in use, and a view is *installed* when all of its members are ready for
// it. So of any two installed views, one follows from the other: two sides never both go on.
//
// A quorum is more than half of the voters, or half of them with the oldest. A lost process still
// votes, since it may be on the other side of a partition, unless it is *fenced*: known never to go
// on without us. There are three ways to know that:
//
//  - It said goodbye.
//  - It is found dead, less than the time limit after it last heard from us. Nobody is ready for a
//    view without a process before that process has been silent for so long.
//  - It is on our host, and we have told it that it is lost. A process that drops a neighbour waits
//    a few ticks for such news about itself, so at least one of the two hears of the other.

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/deadline.h"
#include "elastic/lifeline.h"
#include "job/monitor.h"
#include "job/status.h"

namespace isograd::elastic {

/// Older processes have lower ids, and so lower ranks.
using ProcessId = std::uint64_t;

struct Member {
  Endpoint endpoint;
  std::string host_identity;
  /// For messages, as in "process 4711 on node3".
  std::string name;
  /// What `isograd run` knows the process by.
  std::string launch_id;
  Lifeline::Name lifeline;
};

struct View {
  std::map<ProcessId, Member> members;
  /// With how each has gone, as far as the first to notice could tell.
  std::map<ProcessId, Presence> lost;
  std::set<ProcessId> fenced;
  /// Makes a new view of the same processes.
  std::int64_t renewals = 0;
  /// The most calls of the trainer that a process had finished when it said goodbye, or -1.
  std::int64_t finished_calls = -1;
  /// An error with which a process has said goodbye, and that ends the run. None without a message.
  Failure failure;

  /// Equal for two views if they have the same processes, fences and renewals.
  [[nodiscard]] std::uint64_t digest() const;
  /// How many processes have said goodbye.
  [[nodiscard]] std::size_t departures() const;
};

struct Gossip {
  ProcessId from = 0;
  std::uint64_t digest = 0;
  /// Left out if the receiver is known to have it.
  std::optional<View> view;
  /// The sender's clock, and the receiver's in the last gossip that the sender has taken from it.
  Milliseconds sent{};
  std::optional<Milliseconds> echo;
  /// Whether the sender has nothing more to learn about the lost processes.
  bool is_settled = false;
  bool is_ready = false;
  /// Whether it has ever installed a view, and so knows who the voters are.
  bool is_veteran = false;
  /// From the view's first member: where the generation meets, or 0.
  std::uint16_t port = 0;
};

/// One process's part in that protocol. It has no clock, socket or thread: the caller passes the
/// events in, and delivers what `take_outbox` returns, in order for each receiver.
class Membership {
 public:
  enum class Ending : std::uint8_t { Dropped, NoQuorum, Left };
  enum class Start : std::uint8_t { Founder, Joiner };

  /// `first` has `self` as a member. `limit` is how long a process may be silent.
  Membership(ProcessId self, const View& first, Start start, Milliseconds limit, Milliseconds now);

  /// The least time between two calls of `tick`. Silence is counted in ticks, so a process that was
  /// itself stopped blames nobody.
  [[nodiscard]] Milliseconds period() const { return period_; }
  void tick(Milliseconds now);
  void receive(const Gossip& gossip, Milliseconds now);
  /// The host of `peer` has answered that nothing listens at its port, or its lifeline has broken.
  void found_dead(ProcessId peer, Milliseconds now);
  /// Gossip for `peer` may have been lost with a link.
  void repeat_to(ProcessId peer, Milliseconds now);

  void admit(ProcessId joiner, const Member& member, Milliseconds now);
  /// These do nothing unless the view still has `digest`.
  void renew(std::uint64_t digest, Milliseconds now);
  void offer_port(std::uint64_t digest, std::uint16_t port, Milliseconds now);
  /// The ending is `Left` once all others have heard of it.
  void leave(std::int64_t finished_calls, const Failure& failure, Milliseconds now);

  std::vector<std::pair<ProcessId, Gossip>> take_outbox() { return std::exchange(outbox_, {}); }
  /// Where to send to `peer`. Null if nothing more will be sent to it.
  [[nodiscard]] const Endpoint* endpoint_of(ProcessId peer) const;

  [[nodiscard]] const View& view() const { return view_; }
  [[nodiscard]] std::uint64_t digest() const { return digest_; }
  [[nodiscard]] bool is_installed() const { return installed_ == digest_; }
  /// The port that the view's first member has offered, or 0.
  [[nodiscard]] std::uint16_t port() const;
  /// Once it is set, this process must close its port.
  [[nodiscard]] std::optional<Ending> ending() const { return ending_; }
  /// Whether this process has left, and all others had left or died by the time that they heard.
  [[nodiscard]] bool has_left_last() const { return ending_ == Ending::Left && !is_outlived_; }

 private:
  /// Another member, or a lost one that is not yet settled.
  struct Peer {
    Member member;
    /// Without its view.
    std::optional<Gossip> last;
    int silent_ticks = 0;
    int ticks_since_loss = 0;
    bool is_gone = false;
  };
  using Voters = std::set<ProcessId>;

  void merge(const View& other);
  void lose(ProcessId peer, Presence how);
  [[nodiscard]] bool is_lost(ProcessId process) const { return view_.lost.contains(process); }
  [[nodiscard]] bool is_neighbour(const Peer& peer) const;
  [[nodiscard]] bool has_timed_out(const Peer& peer) const;
  [[nodiscard]] bool has_quorum() const;
  [[nodiscard]] bool heeds_accusation_by(ProcessId peer) const;
  /// Draws the conclusions from an event, and tells the others of any change.
  void advance(Milliseconds now);
  void forget_settled(Milliseconds now);
  void decide();
  void send(ProcessId to, const Peer& peer, Milliseconds now);
  void send_to_all(Milliseconds now);

  ProcessId self_;
  std::string host_;
  Milliseconds limit_;
  Milliseconds period_;
  View view_;
  std::uint64_t digest_ = 0;
  std::map<ProcessId, Peer> peers_;
  /// The members of the last installed view, and of each that this process has been ready for
  /// since. Another process may have installed any of those.
  std::set<Voters> electorates_;
  bool is_veteran_;
  bool is_settled_ = false;
  bool is_ready_ = false;
  bool is_outlived_ = false;
  std::optional<std::uint64_t> installed_;
  std::uint16_t port_ = 0;
  std::optional<Ending> ending_;
  std::vector<std::pair<ProcessId, Gossip>> outbox_;
};

}  // namespace isograd::elastic
