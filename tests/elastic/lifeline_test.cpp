#include "elastic/lifeline.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <future>
#include <optional>
#include <sstream>
#include <thread>

#include "support/ranks.h"

namespace isograd::elastic {
namespace {

constexpr std::chrono::milliseconds kQuietTime{150};

/// A forked process with a lifeline. It lives until it is killed.
class Holder {
 public:
  Holder() {
    std::array<int, 2> ends{};
    EXPECT_EQ(::pipe(ends.data()), 0);
    process_ = ::fork();
    if (process_ == 0) {
      const Lifeline lifeline;
      ::dprintf(ends[1], "%d %s", lifeline.name().segment, lifeline.name().token.c_str());
      while (true) {
        ::pause();
      }
    }
    std::array<char, 64> line{};
    EXPECT_GT(::read(ends[0], line.data(), line.size() - 1), 0);
    std::istringstream(line.data()) >> name_.segment >> name_.token;
  }
  Holder(const Holder&) = delete;
  Holder& operator=(const Holder&) = delete;
  ~Holder() {
    send(SIGKILL);
    ::waitpid(process_, nullptr, 0);
  }

  [[nodiscard]] const Lifeline::Name& name() const { return name_; }
  void send(int signal) const { ::kill(process_, signal); }

 private:
  pid_t process_;
  Lifeline::Name name_;
};

TEST(Lifeline, TellsEveryWatcherOfADeathButNotOfAStop) {
  testing::fork_ranks({1}, [](int) {
    const Holder holder;
    std::array<std::promise<void>, 2> deaths;
    std::array<Lifeline, 2> watchers;
    for (const std::size_t index : {0, 1}) {
      watchers[index].watch(holder.name(), [&, index] { deaths[index].set_value(); });
    }
    const std::future<void> first = deaths[0].get_future();
    holder.send(SIGSTOP);
    EXPECT_EQ(first.wait_for(kQuietTime), std::future_status::timeout);
    holder.send(SIGKILL);
    first.wait();
    deaths[1].get_future().wait();
  });
}

TEST(Lifeline, IsSilentAboutAnOrderlyEndAndAboutAnotherTokensSegment) {
  testing::fork_ranks({1}, [](int) {
    const Holder stranger;
    std::atomic<int> deaths = 0;
    std::optional<Lifeline> orderly(std::in_place);
    std::array<Lifeline, 2> watchers;
    watchers[0].watch(orderly->name(), [&] { ++deaths; });
    watchers[1].watch({stranger.name().segment, "another"}, [&] { ++deaths; });
    orderly.reset();
    stranger.send(SIGKILL);
    std::this_thread::sleep_for(kQuietTime);
    EXPECT_EQ(deaths, 0);
  });
}

}  // namespace
}  // namespace isograd::elastic
