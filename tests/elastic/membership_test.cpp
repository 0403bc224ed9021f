// Runs the membership protocol on a simulated network, with a clock of its own.

#include "elastic/membership.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <random>

#include "base/settings.h"

namespace isograd::elastic {
namespace {

constexpr Milliseconds kLimit{100};
using Ids = std::set<ProcessId>;

Ids members_of(const View& view) {
  Ids ids;
  for (const auto& [id, member] : view.members) {
    ids.insert(id);
  }
  return ids;
}

/// Links keep their order and lose nothing while both ends live, as TCP's do. Between hosts they
/// may be slow, or stall for as long as a host is cut off.
class Simulation {
 public:
  /// `hosts` has each founder's.
  explicit Simulation(const std::vector<int>& hosts, unsigned seed = 0) : random_(seed) {
    View first;
    for (const int host : hosts) {
      processes_[first.members.size()].host = host;
      first.members.emplace(first.members.size(), member_on(host));
    }
    for (auto& [id, process] : processes_) {
      process.membership.emplace(id, first, Membership::Start::Founder, kLimit, now_);
    }
    run(Milliseconds(30));
  }

  int draw(int count) { return static_cast<int>(random_() % count); }
  [[nodiscard]] int count() const { return static_cast<int>(processes_.size()); }
  void kill(ProcessId id) { processes_.at(id).is_dead = true; }
  void freeze(ProcessId id, bool is_frozen) { processes_.at(id).is_frozen = is_frozen; }
  void cut_off(int host, bool is_cut) { is_cut_[host] = is_cut; }
  void leave(ProcessId id) {
    act(id, [&](Membership& own) { own.leave(0, {}, now_); });
  }
  void renew(ProcessId id) {
    act(id, [&](Membership& own) { own.renew(own.digest(), now_); });
  }
  void join(ProcessId sponsor, int host) {
    const ProcessId id = processes_.size();
    processes_[id].host = host;
    act(sponsor, [&](Membership& own) {
      if (own.is_installed()) {
        own.admit(id, member_on(host), now_);
      }
    });
  }

  void run(Milliseconds time) {
    for (const Milliseconds end = now_ + time; now_ < end; ++now_) {
      for (auto& [id, process] : processes_) {
        // A process may see its timer before its sockets, or after them.
        const bool ticks_first = draw(2) == 0;
        if (ticks_first) {
          tick(id);
        }
        deliver(id);
        tick(id);
      }
    }
  }

  /// Those that are alive and have not ended.
  [[nodiscard]] Ids survivors() const {
    Ids ids;
    for (const auto& [id, process] : processes_) {
      if (process.membership && !process.is_dead) {
        ids.insert(id);
      }
    }
    return ids;
  }
  [[nodiscard]] bool have_installed(const Ids& ids) const {
    return std::ranges::all_of(ids, [&](ProcessId id) {
      const Membership& own = *processes_.at(id).membership;
      return !own.ending() && own.is_installed() && members_of(own.view()) == ids;
    });
  }
  [[nodiscard]] std::optional<Membership::Ending> ending_of(ProcessId id) const {
    return processes_.at(id).membership->ending();
  }
  [[nodiscard]] bool has_left_last(ProcessId id) const {
    return processes_.at(id).membership->has_left_last();
  }
  /// Whether, of any two views that were ever installed, one follows from the other.
  [[nodiscard]] bool has_one_history() const {
    const auto follows = [](const View& later, const View& earlier) {
      const auto is_lost = [&](const auto& each) { return later.lost.contains(each.first); };
      const auto is_known = [&](const auto& each) {
        return is_lost(each) || later.members.contains(each.first);
      };
      return std::ranges::all_of(earlier.lost, is_lost) &&
             std::ranges::all_of(earlier.members, is_known);
    };
    return std::ranges::all_of(installed_, [&](const auto& one) {
      return std::ranges::all_of(installed_, [&](const auto& other) {
        return follows(one.second, other.second) || follows(other.second, one.second);
      });
    });
  }

 private:
  struct Letter {
    Milliseconds due;
    /// Empty for the answer that the sender's port is closed.
    std::optional<Gossip> gossip;
  };
  struct Process {
    int host = 0;
    std::optional<Membership> membership;
    bool is_dead = false;
    bool is_frozen = false;
    Milliseconds tick_at{};
    std::map<ProcessId, std::deque<Letter>> inbox;
    /// A refusal comes on another socket than the gossip, and may overtake it.
    std::map<ProcessId, std::deque<Letter>> refusals;
  };

  static Member member_on(int host) { return {.host_identity = std::to_string(host)}; }

  template <typename Event>
  void act(ProcessId id, Event event) {
    Process& process = processes_.at(id);
    if (!process.membership || process.is_dead || process.is_frozen) {
      return;
    }
    event(*process.membership);
    for (auto& [to, gossip] : process.membership->take_outbox()) {
      Process& receiver = processes_.at(to);
      const Milliseconds due = now_ + Milliseconds(receiver.host == process.host ? 0 : draw(6));
      receiver.is_dead ? process.refusals[to].push_back({due})
                       : receiver.inbox[id].push_back({due, std::move(gossip)});
    }
    if (process.membership->is_installed()) {
      installed_.emplace(process.membership->digest(), process.membership->view());
    }
    process.is_dead = process.membership->ending().has_value();
  }

  void tick(ProcessId id) {
    act(id, [&](Membership& own) {
      if (Milliseconds& next = processes_.at(id).tick_at; now_ >= next) {
        next = now_ + own.period();
        own.tick(now_);
      }
    });
  }

  void deliver(ProcessId id) {
    Process& process = processes_.at(id);
    for (auto* boxes : {&process.refusals, &process.inbox}) {
      for (auto& [from, letters] : *boxes) {
        const int host = processes_.at(from).host;
        const bool is_stalled = host != process.host && (is_cut_[host] || is_cut_[process.host]);
        while (!is_stalled && !process.is_frozen && !letters.empty() &&
               letters.front().due <= now_) {
          const std::optional<Gossip> gossip = std::move(letters.front().gossip);
          letters.pop_front();
          if (!process.membership && gossip && gossip->view && gossip->view->members.contains(id)) {
            process.membership.emplace(id, *gossip->view, Membership::Start::Joiner, kLimit, now_);
          }
          act(id, [&](Membership& own) {
            gossip ? own.receive(*gossip, now_) : own.found_dead(from, now_);
          });
        }
      }
    }
  }

  std::mt19937 random_;
  Milliseconds now_{};
  std::map<ProcessId, Process> processes_;
  std::map<int, bool> is_cut_;
  std::map<std::uint64_t, View> installed_;
};

TEST(Membership, TheLastOfAnyNumberGoesOnIfTheOthersAreKnownToBeDead) {
  Simulation job({0, 1, 2, 3});
  for (const ProcessId id : {0, 1, 2}) {
    job.kill(id);
  }
  job.run(kLimit / 2);
  EXPECT_TRUE(job.have_installed({3}));
}

TEST(Membership, AFrozenNeighbourIsDroppedEvenIfItIsTheOlderOfTwoAndIsToldWhenItWakes) {
  Simulation job({0, 0});
  job.freeze(0, true);
  job.run(kLimit - Milliseconds(20));
  EXPECT_FALSE(job.have_installed({1}));
  job.run(kLimit);
  EXPECT_TRUE(job.have_installed({1}));
  job.freeze(0, false);
  job.run(Milliseconds(5));
  EXPECT_EQ(job.ending_of(0), Membership::Ending::Dropped);
}

TEST(Membership, OnlyTheLargerSideOfAPartitionGoesOnOrOfEqualOnesTheOlder) {
  Simulation uneven({0, 1, 2});
  uneven.cut_off(0, true);
  uneven.run(3 * kLimit);
  EXPECT_TRUE(uneven.have_installed({1, 2}));
  EXPECT_EQ(uneven.ending_of(0), Membership::Ending::NoQuorum);

  Simulation even({0, 1, 1, 0});
  even.cut_off(0, true);
  even.run(3 * kLimit);
  EXPECT_TRUE(even.have_installed({0, 3}));
  EXPECT_EQ(even.survivors(), (Ids{0, 3}));
}

TEST(Membership, AProcessThatWakesAfterAllOthersHaveEndedDoesNotGoOnAlone) {
  Simulation job({0, 1, 2});
  job.freeze(0, true);
  job.cut_off(0, true);
  job.run(3 * kLimit);
  job.kill(1);
  job.kill(2);
  job.cut_off(0, false);
  job.freeze(0, false);
  job.run(3 * kLimit);
  EXPECT_EQ(job.survivors(), Ids());
  EXPECT_TRUE(job.has_one_history());
}

TEST(Membership, AJobThatIsStoppedAsAWholeLosesNobody) {
  Simulation job({0, 0, 1});
  for (const bool is_frozen : {true, false}) {
    for (const ProcessId id : {0, 1, 2}) {
      job.freeze(id, is_frozen);
    }
    job.run(10 * kLimit);
  }
  EXPECT_TRUE(job.have_installed({0, 1, 2}));
}

TEST(Membership, AJoinerTakesOverFromAFounderThatLeaves) {
  Simulation job({0});
  job.join(0, 1);
  job.run(kLimit / 2);
  EXPECT_TRUE(job.have_installed({0, 1}));
  job.leave(0);
  job.run(kLimit / 2);
  EXPECT_EQ(job.ending_of(0), Membership::Ending::Left);
  EXPECT_TRUE(job.have_installed({1}));
}

TEST(Membership, OnlyThoseThatNobodyOutlivesHaveLeftLast) {
  Simulation job({0, 0, 1, 1});
  job.leave(0);
  job.run(kLimit / 2);
  job.kill(3);
  job.leave(1);
  job.leave(2);
  job.run(kLimit / 2);
  EXPECT_EQ(job.ending_of(0), Membership::Ending::Left);
  EXPECT_FALSE(job.has_left_last(0));
  EXPECT_TRUE(job.has_left_last(1));
  EXPECT_TRUE(job.has_left_last(2));
}

TEST(Membership, UnderRandomFaultsTwoSidesNeverBothGoOnAndTheSurvivorsAgree) {
  const unsigned seeds = variable("ISOGRAD_SOAK") == "1" ? 20000 : 400;
  unsigned survived = 0;
  for (unsigned seed = 0; seed < seeds; ++seed) {
    std::mt19937 random(seed);
    std::vector<int> hosts(1 + (random() % 6));
    std::ranges::generate(hosts, [&, count = 1 + (random() % 3)] { return random() % count; });
    Simulation job(hosts, seed);
    for (int events = job.draw(12); events > 0; --events) {
      const ProcessId id = job.draw(job.count());
      switch (job.draw(9)) {
        case 0:
          job.kill(id);
          break;
        case 1:
          job.leave(id);
          break;
        case 2:
          job.renew(id);
          break;
        case 3:
          job.join(id, job.draw(3));
          break;
        case 4:
        case 5:
        case 6:
          job.freeze(id, job.draw(2) == 0);
          break;
        default:
          job.cut_off(job.draw(3), job.draw(2) == 0);
      }
      // The pauses cluster around the moments at which the protocol decides something.
      job.run((job.draw(3) == 0 ? kLimit : Milliseconds(0)) +
              Milliseconds(job.draw(2) * job.draw(45)));
    }
    for (int id = 0; id < job.count(); ++id) {
      job.freeze(id, false);
    }
    for (int host = 0; host < 3; ++host) {
      job.cut_off(host, false);
    }
    job.run(4 * kLimit);
    ASSERT_TRUE(job.has_one_history()) << "seed " << seed;
    ASSERT_TRUE(job.have_installed(job.survivors())) << "seed " << seed;
    survived += job.survivors().empty() ? 0 : 1;
  }
  // A protocol in which all give up would be safe too.
  EXPECT_GT(survived, seeds * 2 / 3);
}

}  // namespace
}  // namespace isograd::elastic
