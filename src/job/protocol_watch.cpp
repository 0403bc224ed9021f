#include <algorithm>

#include "base/text.h"
#include "job/protocol.h"

namespace isograd {
namespace {

/// How long the ranks have to say that they are behind.
constexpr Milliseconds kTimeToAnswer{500};

double seconds_of(Milliseconds time) {
  return Deadline(time).seconds();
}

}  // namespace

std::string Monitor::Protocol::describe(const std::vector<int>& ranks) const {
  const std::string& host = roster_.hosts.at(ranks.front());
  const bool on_one_host =
      std::ranges::all_of(ranks, [&](int rank) { return roster_.hosts.at(rank) == host; });
  return text(rank_list(ranks), " on ", host, on_one_host ? "" : " and elsewhere");
}

// NOLINTBEGIN(misc-no-recursion): the coordinator hands its own messages to itself.
void Monitor::Protocol::announce(const std::string& key, const std::string& warning) {
  if (!announced_.insert(key).second) {
    return;
  }
  warn(warning);
  const Json message{{"type", "warning"}, {"key", key}, {"text", warning}};
  coordinator_ == rank_ ? send_to_all(message) : send(coordinator_, message);
}

void Monitor::Protocol::beat() {
  if (leaving_) {
    return;
  }
  // The coordinator and each other rank watch each other.
  std::vector<int> watched;
  for (int rank = coordinator_; rank < (coordinator_ == rank_ ? size_ : coordinator_ + 1); ++rank) {
    if (rank != rank_ && status.presence(rank) == Presence::Here) {
      watched.push_back(rank);
      send(rank, {{"type", "beat"}});
    }
  }
  const Heartbeat::Findings findings = heartbeat_->beat(watched);
  if (!findings.quiet.empty()) {
    const std::string warning =
        text("Nothing has been heard from ", describe(findings.quiet), " for ",
             seconds_of(heartbeat_->warning_time()), " s: frozen, or cut off from rank ", rank_,
             ". That is an error after ", seconds_of(heartbeat_->limit()), " s.");
    announce("quiet " + rank_list(findings.quiet), warning);
  }
  for (const int rank : findings.lost) {
    depart(rank, Presence::Silent);
  }
  links.post([this] { beat(); }, heartbeat_->period());
}

void Monitor::Protocol::report(const std::optional<BlockedThread>& blocked_thread) {
  report_ = {{"type", "blocked"}, {"blockage", blocked_thread ? pack(*blocked_thread) : Json()}};
  send(coordinator_, report_);
}

void Monitor::Protocol::note_blocked(int sender, const Json& message) {
  if (message.at("blockage").is_null()) {
    blocked_.erase(sender);
    return;
  }
  blocked_[sender] = unpack_blocked_thread(message.at("blockage"), size_);
  if (const auto deadlock = find_deadlock(blocked_, sender)) {
    fail({Fault::Mismatch, *deadlock});
  }
}

void Monitor::Protocol::report_overdue(const WaitTarget& target, double seconds) {
  send(coordinator_, {{"type", "overdue"}, {"need", pack(target)}, {"seconds", seconds}});
}

void Monitor::Protocol::ask_who_is_late(int waiter, const Json& message) {
  WaitTarget target = unpack_target(message.at("need"), size_);
  const std::string key = text(target.comm, " ", target.count, " ",
                               target.counted == Counted::Collectives ? -1 : waiter);
  if (!heartbeat_ || queries_.contains(key)) {
    return;
  }
  const std::vector<int> members = std::exchange(target.ranks, {});
  const Json question{{"type", "question"},
                      {"key", key},
                      {"need", pack(target)},
                      {"waiter", waiter},
                      {"seconds", message.at("seconds")}};
  queries_[key].question = question;
  for (const int member : members) {
    send(member, question);
  }
  links.post([this, key] { warn_of_late_ranks(key); }, kTimeToAnswer);
}

void Monitor::Protocol::answer(const Json& question) {
  const WaitTarget target = unpack_target(question.at("need"), size_);
  // For a wait in an exchange, `comm` is the exchange's key. A rank that has contributed is not
  // late.
  if (!heartbeat_ || target.comm.empty() || exchanges_.contains(target.comm)) {
    return;
  }
  if (const std::optional<LastCall> last =
          roster_.last_call_if_behind(target, question.at("waiter"))) {
    send(coordinator_, {{"type", "behind"},
                        {"key", question.at("key")},
                        {"last", last->description},
                        {"serial", last->serial}});
  }
}

void Monitor::Protocol::warn_of_late_ranks(const std::string& key) {
  const LateRankQuery query = std::move(queries_.extract(key).mapped());
  // Without answers, either all ranks have started the call, or the late ones are silent, which the
  // heartbeat reports.
  if (query.answers.empty()) {
    return;
  }
  std::vector<int> late;
  late.reserve(query.answers.size());
  for (const auto& [rank, answer] : query.answers) {
    late.push_back(rank);
  }
  const Json& first = query.answers.begin()->second;
  // The key names the late rank's latest call, so one pause gets one warning however many calls
  // wait for it.
  announce(text("late ", late.front(), " ", first.at("serial")),
           text("After ", query.question.at("seconds").get<double>(), " s, ",
                unpack_target(query.question.at("need"), size_).call, " still waits for ",
                describe(late), ". Rank ", late.front(), " is alive, and ",
                first.at("last").get<std::string>(), "."));
}
// NOLINTEND(misc-no-recursion)

}  // namespace isograd
