// How a process gets into an elastic run: it joins one that has a notice at the rendezvous point,
// and otherwise starts one.

#include <fcntl.h>
#include <isograd/error.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "base/interrupt.h"
#include "base/text.h"
#include "comm/agreement.h"
#include "comm/init.h"
#include "comm/start_job.h"
#include "elastic/generations.h"
#include "job/job.h"
#include "job/wait.h"
#include "trace/recorder.h"

namespace isograd::elastic {
namespace {

constexpr Milliseconds kLookPeriod{100};
/// How long the members that a notice names have to answer a knock.
constexpr Milliseconds kKnockLimit{5000};

/// Ends a rendezvous, because a run has turned up at its address, or its store has gone.
struct LookAgain : std::exception {};

/// A random key that only this user can read, on this host.
std::string users_key() {
  const std::string path = private_file("key");
  if (::access(path.c_str(), R_OK) != 0) {
    const std::string draft = text(path, ".", ::getpid());
    std::ofstream(draft) << random_token();
    // Of several processes that do this at once, the first wins.
    static_cast<void>(::link(draft.c_str(), path.c_str()) == 0);
    ::unlink(draft.c_str());
  }
  std::string key;
  // A key that nobody else has only keeps joiners out.
  return std::ifstream(path) >> key ? key : random_token();
}

bool is_this_host(const std::string& host, const Deadline& deadline) {
  return std::ranges::any_of(resolve(host, deadline), [](const std::string& address) {
    return is_loopback(address) || route_to(address) == address;
  });
}

/// Whether a run uses the port at which this process would start one.
bool is_port_claimed(const Placement& placement) {
  return placement.size > 0 && serves_store(placement) &&
         PortClaim::exists(served_by_ranks(placement)->port);
}

}  // namespace

Generations::Generations(const InitOptions& options, std::vector<std::string> description)
    : settings_(settings_of(options)),
      placement_(find_open_placement(options.address, options.rank, options.world_size)),
      description_(std::move(description)) {
  if (!settings_.secret.empty()) {
    rpc::check_secret_length(settings_.secret);
  }
  description_.push_back(settings_.describe_shared());
  description_.push_back(text("ISOGRAD_MIN_RANKS=", settings_.min_ranks));
  start_or_join();
  const std::scoped_lock lock(mutex_);
  beacon_ = std::make_unique<Beacon>(placement_);
}

void Generations::start_or_join() {
  const Deadline deadline(settings_.timeout);
  RendezvousPoint point = rendezvous_point(placement_);
  std::string stale;
  point.while_waiting = [&, look_at = Deadline(kLookPeriod)](const BoundedStore& store) mutable {
    if (look_at.passed()) {
      // A joiner that takes itself for rank 0 may serve a store on a host that the job is not on.
      const bool is_astray =
          serves_store(placement_) && !is_this_host(served_by_ranks(placement_)->host, deadline);
      if (const std::string notice =
              is_astray ? look_for_notice(placement_).notice : notice_in(store);
          !notice.empty() && notice != stale) {
        throw LookAgain();
      }
      look_at = Deadline(kLookPeriod);
    }
  };
  if (served_by_ranks(placement_) != nullptr) {
    // It may have been the beacon of another run, and rank 0 may be still to come.
    point.on_store_failure = [] { throw LookAgain(); };
  }
  bool was_put_off = false;
  for (bool has_ended = false; !deadline.passed(); std::this_thread::sleep_for(kLookPeriod)) {
    check_interrupt();
    const Lookup lookup = look_for_notice(placement_);
    const std::optional<Notice> notice = Notice::decode(lookup.notice);
    const Answer answer = notice ? knock(*notice, deadline) : Answer::NoJob;
    if (answer == Answer::Admitted) {
      tell_launcher(placement_, LaunchEvent::Joined, {node_->self().launch_id});
      return;
    }
    node_.reset();
    stale = lookup.notice;
    was_put_off = answer == Answer::PutOff;
    // The members that took the knock may have gone while newer ones go on, so it looks once more.
    if (answer == Answer::Ended || was_put_off) {
      has_ended = has_ended || answer == Answer::Ended;
      continue;
    }
    if (has_ended) {
      throw PeerError("The job ended before this process could join it.");
    }
    try {
      if (may_start(lookup.is_unsure || answer == Answer::Silent)) {
        found(point, deadline);
        return;
      }
    } catch (const LookAgain&) {  // NOLINT(bugprone-empty-catch): the next turn does.
    }
  }
  if (was_put_off || is_port_claimed(placement_)) {
    throw TimeoutError(
        text("After ", deadline.seconds(), " s, the elastic job at ", point.name,
             " had neither ended nor begun a step. End its trainer on every rank, use another "
             "address, or raise ISOGRAD_TIMEOUT."));
  }
  throw TimeoutError(text("After ", deadline.seconds(), " s, no job had answered at ", point.name,
                          ". To join one, name a host on which it has a rank. To start one, set "
                          "RANK and WORLD_SIZE, with rank 0 on that host."));
}

// Several founders start only if all come. A single one must be sure that no job runs already.
bool Generations::may_start(bool is_unsure) const {
  if (is_port_claimed(placement_)) {
    return false;
  }
  if (placement_.size != 1) {
    return placement_.size > 1;
  }
  const auto* tcp = std::get_if<TcpRendezvous>(&placement_.rendezvous);
  return !is_unsure && (tcp == nullptr || tcp->served_by_launcher ||
                        is_this_host(tcp->host, Deadline(settings_.timeout)));
}

void Generations::make_node(const std::string& address) {
  node_ = std::make_unique<Node>(
      address, settings_.peer_timeout,
      Node::Credentials{settings_.secret.empty() ? users_key() : settings_.secret, description_},
      Node::Handlers{.changed = [this](const Node::State& state) { on_change(state); },
                     .departed =
                         [this](std::size_t departures) {
                           const std::scoped_lock lock(mutex_);
                           if (beacon_) {
                             beacon_->withdraw(departures);
                           }
                         }});
}

void Generations::found(const RendezvousPoint& point, const Deadline& deadline) {
  const int rank = placement_.rank;
  if (placement_.size < settings_.min_ranks) {
    throw UsageError(text("ISOGRAD_MIN_RANKS is ", settings_.min_ranks,
                          ", but the job starts with ", placement_.size,
                          ". Lower it, or start more ranks."));
  }
  const auto meet_founders = [&] {
    const std::shared_ptr<Monitor> monitor = rendezvous(rank, placement_.size, point, deadline);
    monitor_ = monitor;
    return monitor;
  };
  comm_ = start_job(rank, placement_.size, meet_founders, settings_);
  recording_ = trace::Recorder::start(settings_.trace, rank, placement_.size);
  comm_->run("the comparison of the trainers", [&](const CallScope& scope) {
    require_equal(scope, description_, "Give every rank the same model and settings.",
                  "The ElasticTrainer");
  });

  // Other hosts may join a job of one host if they can reach its address and know a secret.
  Job& job = comm_->job();
  const auto* tcp = std::get_if<TcpRendezvous>(&placement_.rendezvous);
  const bool is_open = tcp != nullptr && !means_loopback(tcp->host) && !settings_.secret.empty();
  make_node(is_open && is_loopback(job.address()) ? public_address_toward({tcp->host})
                                                  : job.address());
  tell_launcher(placement_, LaunchEvent::Joined, {node_->self().launch_id});
  const std::vector<Member> founders =
      c10::fmap(job.exchange("founders", job.everyone(), encode(node_->self())), decode_member);
  const std::string name = job.exchange("name", job.everyone(), random_token()).front();
  const std::string token = job.exchange("token", job.everyone(), random_token()).front();
  {
    const std::scoped_lock lock(mutex_);
    for (const Member& founder : founders) {
      view_.members.emplace(view_.members.size(), founder);
    }
    announced_ = view_;
    digest_ = view_.digest();
  }
  node_->found(founders, rank, name, token);
}

Generations::Answer Generations::knock(const Notice& notice, const Deadline& deadline) {
  const Member& first = notice.members.front();
  const bool is_confined = is_loopback(first.endpoint.address);
  if (is_confined && first.host_identity != host_identity()) {
    if (std::holds_alternative<FileRendezvous>(placement_.rendezvous) && placement_.size > 1) {
      return Answer::NoJob;  // An earlier job on another host may have left the notice.
    }
    throw UsageError(
        "The job takes in no processes from other hosts. For that, start it with ISOGRAD_SECRET "
        "set, and with its host's name as MASTER_ADDR.");
  }
  make_node(is_confined ? kLoopback : public_address_toward({first.endpoint.address}));
  node_->knock(notice);
  for (const Deadline answer_limit(kKnockLimit);; check_interrupt()) {
    const Node::State state = node_->await(Wait::kPoll, [](const Node::State& now) {
      return now.digest != 0 || now.open_knocks == 0;
    });
    if (state.digest != 0) {
      const std::scoped_lock lock(mutex_);
      announced_ = state.view;
      announced_.members.erase(node_->id());
      return Answer::Admitted;
    }
    const bool is_over = state.open_knocks == 0 || (!state.was_accepted && answer_limit.passed());
    if (is_over && state.was_accepted) {
      return Answer::Ended;
    }
    if (is_over && !state.refusal.empty()) {
      throw UsageError(state.refusal);
    }
    if (state.was_put_off && (is_over || deadline.passed())) {
      return Answer::PutOff;
    }
    if (is_over) {
      return state.open_knocks > 0 || state.had_no_answer ? Answer::Silent : Answer::NoJob;
    }
    if (deadline.passed()) {
      throw TimeoutError(text("After ", deadline.seconds(),
                              " s, the job had not begun a step, and so had not taken this process "
                              "in. If it may take that long, raise ISOGRAD_TIMEOUT."));
    }
  }
}

}  // namespace isograd::elastic
