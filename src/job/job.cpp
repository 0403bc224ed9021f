#include "job/job.h"

#include <algorithm>
#include <iomanip>
#include <iterator>
#include <numeric>
#include <sstream>

#include "base/cores.h"
#include "base/network.h"
#include "base/text.h"
#include "job/wait.h"

namespace isograd {

namespace {

/// In a large exchange, members pass the values on to each other. This is how long that may take
/// after one member has left.
constexpr Milliseconds kRelayLimit{10000};

}  // namespace

Job::Job(int rank, int size, std::shared_ptr<Monitor> monitor, const Settings& settings)
    : rank_(rank),
      timeout_(settings.timeout),
      peer_timeout_(settings.peer_timeout),
      monitor_(std::move(monitor)),
      hosts_(size),
      at_exit_([this] { leave(); }) {
  introduce();
}

void Job::leave() {
  if (monitor_) {
    monitor_->leave();
  }
}

void Job::introduce() {
  const std::string here = host_identity();
  std::string introduction = text(address(), " ", monitor_ ? monitor_->endpoint().port : 0, " ",
                                  here, " ", std::quoted(host_name()));
  for (const int cpu : allowed_cpus()) {
    introduction += text(" ", cpu);
  }

  const std::vector<std::string> introductions = exchange("introduction", everyone(), introduction);
  std::vector<Endpoint> endpoints(size());
  std::set<int> cpus;
  for (int rank = 0; rank < size(); ++rank) {
    std::istringstream fields(introductions[rank]);
    std::string identity;
    fields >> endpoints[rank].address >> endpoints[rank].port >> identity >>
        std::quoted(hosts_[rank]);
    if (identity == here) {
      neighbours_.push_back(rank);
      cpus.insert(std::istream_iterator<int>(fields), {});
    }
  }
  host_cores_ = static_cast<int>(cpus.size());
  host_cores_ = std::min(host_cores_, core_quota().value_or(host_cores_));
  if (monitor_) {
    monitor_->begin({std::move(endpoints), hosts_, peer_timeout_,
                     std::bind_front(&Job::last_call_if_behind, this)});
  }
}

std::vector<int> Job::everyone() const {
  std::vector<int> ranks(size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

std::string Job::address() const {
  return monitor_ ? monitor_->endpoint().address : kLoopback;
}

std::vector<std::string> Job::exchange(const std::string& key, const std::vector<int>& members,
                                       const std::string& value) {
  status().check();
  if (members.size() == 1) {
    return {value};
  }
  auto values = monitor_->exchange(key, members, value);
  const auto ready = [&](Milliseconds limit) {
    return values.wait_for(limit) == std::future_status::ready;
  };
  const std::string call = "the set-up of a group";
  Wait wait(*this, timeout_,
            [&] { return WaitTarget{.call = call, .comm = key, .ranks = members}; });
  std::optional<Deadline> relay;
  while (!ready(Wait::kPoll)) {
    // The coordinator sends the values before the news that a member went after receiving them.
    const auto gone = std::ranges::find_if(
        members, [&](int rank) { return status().presence(rank) != Presence::Here; });
    if (gone != members.end() && !ready({})) {
      const bool is_relayed =
          members.size() > Monitor::kFanOut && !is_dead(status().presence(*gone));
      relay = relay.value_or(Deadline(is_relayed ? kRelayLimit : Milliseconds::zero()));
      if (relay->passed()) {
        fail_without(*gone, call);
      }
    }
    wait.check({});
  }
  return values.get();
}

void Job::fail(Fault fault, std::string message) {
  const Failure failure{fault, std::move(message)};
  if (monitor_) {
    monitor_->fail(failure);
  } else {
    solo_.record(failure);
  }
  status().raise();
}

std::exception_ptr Job::give_up(Fault fault, std::string message) noexcept {
  try {
    fail(fault, std::move(message));
  } catch (const std::exception&) {
    return std::current_exception();
  }
}

void Job::fail_without(int rank, const std::string& call) {
  // A transport can see a rank go before the failure that made it go has come through the
  // coordinator.
  const Deadline news(kNewsDelay);
  while (status().presence(rank) == Presence::Here && !status().failed() && !news.passed()) {
    std::this_thread::sleep_for(Milliseconds(1));
  }
  const auto who = [&](int other) {
    return text("Rank ", other, hosts_[other].empty() ? "" : " on ", hosts_[other]);
  };
  const auto fate = [&](int other) {
    return status().presence(other) == Presence::Died
               ? std::pair(who(other) + " died",
                           ". Look at its output, and for the kernel's out-of-memory killer.")
               : std::pair(text(who(other), " was frozen or cut off for ",
                                Deadline(peer_timeout_).seconds(), " s"),
                           ". Check its host and the network, or raise ISOGRAD_PEER_TIMEOUT.");
  };
  if (is_dead(status().presence(rank))) {
    const auto [event, remedy] = fate(rank);
    fail(Fault::Peer, text(event, " while rank ", rank_, " needed it for ", call, remedy));
  }
  // If another rank has died, that is probably why this one left. The message about it may have
  // been lost with a dead coordinator.
  for (int other = 0; other < size(); ++other) {
    if (is_dead(status().presence(other))) {
      const auto [event, remedy] = fate(other);
      fail(Fault::Peer, text(event, remedy, " Rank ", rank, " left while rank ", rank_,
                             " needed it for ", call, "."));
    }
  }
  fail(Fault::Peer, text(who(rank), " left while rank ", rank_, " needed it for ", call,
                         ". Look at its output: it failed, or made fewer calls than the others."));
}

void Job::announce(std::string key, std::string warning) {
  monitor_ ? monitor_->announce(std::move(key), std::move(warning)) : warn(warning);
}

std::optional<LastCall> Job::last_call_if_behind(const WaitTarget& target, int waiter) {
  const char* name = "init";
  Clock::time_point time;
  const std::scoped_lock lock(counters_mutex_);
  for (const CallCounters* counters : counters_) {
    const std::scoped_lock counters_lock(counters->mutex_);
    if (counters->comm_ == target.comm && !is_behind(counters->progress_, waiter, target)) {
      return std::nullopt;
    }
    if (counters->last_time_ > time) {
      name = counters->last_name_;
      time = counters->last_time_;
    }
  }
  const auto age = std::chrono::round<std::chrono::seconds>(Clock::now() - time);
  return LastCall{
      text("its last call was ", name, counters_.empty() ? "" : text(", ", age.count(), " s ago")),
      static_cast<std::uint64_t>(time.time_since_epoch().count())};
}

void Job::report_blocked(WaitTarget target) {
  BlockedThread blocked_thread{.target = std::move(target)};
  const std::scoped_lock lock(counters_mutex_);
  for (const CallCounters* counters : counters_) {
    const std::scoped_lock counters_lock(counters->mutex_);
    if (counters->user_ == acting_thread()) {
      blocked_thread.progress[counters->comm_] = counters->progress_;
    }
  }
  monitor_->report(std::move(blocked_thread));
}

CallCounters::CallCounters(Job& job, std::string comm) : job_(job), comm_(std::move(comm)) {
  const std::scoped_lock lock(job_.counters_mutex_);
  job_.counters_.insert(this);
}

CallCounters::~CallCounters() {
  const std::scoped_lock lock(job_.counters_mutex_);
  job_.counters_.erase(this);
}

void CallCounters::note(const char* name) {
  user_ = acting_thread();
  last_name_ = name;
  last_time_ = Clock::now();
}

std::uint64_t CallCounters::count_collective(const char* name) {
  const std::scoped_lock lock(mutex_);
  note(name);
  return ++progress_.collectives;
}

void CallCounters::count_send(int receiver) {
  const std::scoped_lock lock(mutex_);
  note("send");
  ++progress_.sends[receiver];
}

void CallCounters::count_receive(std::span<const int> possible_senders) {
  const std::scoped_lock lock(mutex_);
  note("recv");
  for (const int sender : possible_senders) {
    ++progress_.receives[sender];
  }
}

}  // namespace isograd
