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

// NOLINTBEGIN(misc-no-recursion): the hub hands its own messages to itself.
void Monitor::Protocol::announce(const std::string& key, const std::string& warning) {
  if (!announced_.insert(key).second) {
    return;
  }
  warn(warning);
  const Json message{{"type", "warning"}, {"key", key}, {"text", warning}};
  hub_ == rank_ ? send_to_all(message) : send(hub_, message);
}

void Monitor::Protocol::beat() {
  if (leaving_) {
    return;
  }
  // The hub and each other rank watch each other.
  std::vector<int> watched;
  for (int rank = hub_; rank < (hub_ == rank_ ? size_ : hub_ + 1); ++rank) {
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

void Monitor::Protocol::report(const std::optional<Blockage>& blockage) {
  report_ = {{"type", "blocked"}, {"blockage", blockage ? pack(*blockage) : Json()}};
  send(hub_, report_);
}

void Monitor::Protocol::note_blocked(int sender, const Json& message) {
  if (message.at("blockage").is_null()) {
    blocked_.erase(sender);
    return;
  }
  blocked_[sender] = unpack_blockage(message.at("blockage"), size_);
  if (const auto deadlock = find_deadlock(blocked_, sender)) {
    fail({Fault::Mismatch, *deadlock});
  }
}

void Monitor::Protocol::report_overdue(const WaitTarget& need, double seconds) {
  send(hub_, {{"type", "overdue"}, {"need", pack(need)}, {"seconds", seconds}});
}

void Monitor::Protocol::inquire(int waiter, const Json& message) {
  WaitTarget need = unpack_need(message.at("need"), size_);
  const std::string key =
      text(need.comm, " ", need.count, " ", need.counted == Counted::Collectives ? -1 : waiter);
  if (!heartbeat_ || inquiries_.contains(key)) {
    return;
  }
  const std::vector<int> members = std::exchange(need.ranks, {});
  const Json question{{"type", "question"},
                      {"key", key},
                      {"need", pack(need)},
                      {"waiter", waiter},
                      {"seconds", message.at("seconds")}};
  inquiries_[key].question = question;
  for (const int member : members) {
    send(member, question);
  }
  links.post([this, key] { conclude(key); }, kTimeToAnswer);
}

void Monitor::Protocol::answer(const Json& question) {
  const WaitTarget need = unpack_need(question.at("need"), size_);
  // An exchange goes by its key.
  if (!heartbeat_ || need.comm.empty() || offers_.contains(need.comm)) {
    return;
  }
  if (const std::optional<LastCall> last =
          roster_.last_call_if_behind(need, question.at("waiter"))) {
    send(hub_, {{"type", "behind"},
                {"key", question.at("key")},
                {"last", last->description},
                {"serial", last->serial}});
  }
}

void Monitor::Protocol::conclude(const std::string& key) {
  const Inquiry inquiry = std::move(inquiries_.extract(key).mapped());
  // Otherwise all have started the call, or those that have not are silent.
  if (inquiry.answers.empty()) {
    return;
  }
  std::vector<int> late;
  late.reserve(inquiry.answers.size());
  for (const auto& [rank, answer] : inquiry.answers) {
    late.push_back(rank);
  }
  const Json& first = inquiry.answers.begin()->second;
  // However many calls wait for a rank, one pause of it gets one line.
  announce(text("late ", late.front(), " ", first.at("serial")),
           text("After ", inquiry.question.at("seconds").get<double>(), " s, ",
                unpack_need(inquiry.question.at("need"), size_).call, " still waits for ",
                describe(late), ". Rank ", late.front(), " is alive, and ",
                first.at("last").get<std::string>(), "."));
}
// NOLINTEND(misc-no-recursion)

}  // namespace isograd
