#include "support/ranks.h"

#include <ATen/Parallel.h>
#include <isograd/init.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <optional>
#include <vector>

#include "base/settings.h"
#include "support/hosts.h"

namespace isograd::testing {
namespace {

constexpr unsigned kSecondsUntilHung = 240;

// Destroying LibTorch's operator tables at exit takes longer than most tests do, in every rank.
// This handler ends the process before that, but after the handlers and static objects that the
// test and the library have added. If another thread is left, exit runs in full, because that
// thread could still use what is destroyed. LeakSanitizer needs the full exit too.
#ifndef __SANITIZE_ADDRESS__
void end_early_if_single_threaded(int status, void* /*unused*/) {
  std::error_code error;
  if (std::distance(std::filesystem::directory_iterator("/proc/self/task", error), {}) == 1) {
    static_cast<void>(std::fflush(nullptr));
    ::_exit(status);
  }
}

[[maybe_unused]] const int kEarlyEnd = ::on_exit(end_early_if_single_threaded, nullptr);
#endif

// NOLINTBEGIN(concurrency-mt-unsafe): a forked child has one thread.
[[noreturn]] void be_rank(const Ranks& ranks, int rank, const std::function<void(int)>& body) {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  ::alarm(kSecondsUntilHung);
  ::setenv("ISOGRAD_TIMEOUT", "120", 1);
  for (const auto& [name, value] : ranks.environment) {
    ::setenv(name.c_str(), value.c_str(), 1);
  }
  at::set_num_threads(1);
  {
    SCOPED_TRACE("on rank " + std::to_string(rank));
    try {
      body(rank);
    } catch (const std::exception& error) {
      ADD_FAILURE() << "Uncaught: " << error.what();
    }
  }
  std::exit(::testing::Test::HasFailure() ? 1 : 0);
}
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace

ScratchFolder::ScratchFolder() {
  std::string name = std::filesystem::temp_directory_path() / "isograd-test-XXXXXX";
  if (::mkdtemp(name.data()) == nullptr) {
    throw std::runtime_error("Could not make " + name);
  }
  path_ = name;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

void fork_ranks(const Ranks& ranks, const std::function<void(int)>& body) {
  std::optional<Hosts> hosts;
  if (!ranks.hosts.empty() && !hosts.emplace().exist()) {
    const char* reason = "This needs iproute2 and the right to make network namespaces.";
    if (variable("ISOGRAD_REQUIRE_HOSTS") == "1") {
      GTEST_FAIL() << reason;
    }
    GTEST_SKIP() << reason;
  }
  static_cast<void>(std::fflush(nullptr));
  std::vector<pid_t> children;
  for (int rank = 0; rank < ranks.size; ++rank) {
    const pid_t child = ::fork();
    ASSERT_GE(child, 0);
    if (child == 0) {
      if (hosts) {
        hosts->enter(ranks.hosts.at(rank));
      }
      be_rank(ranks, rank, body);
    }
    children.push_back(child);
  }
  for (int rank = 0; rank < ranks.size; ++rank) {
    int status = 0;
    ::waitpid(children[rank], &status, 0);
    const int signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
    EXPECT_EQ(signal, ranks.killed.contains(rank) ? SIGKILL : 0) << "rank " << rank;
    EXPECT_EQ(WIFEXITED(status) ? WEXITSTATUS(status) : 0, 0) << "rank " << rank;
  }
}

void run_ranks(const Ranks& ranks, const std::function<void(const Group&)>& body) {
  const ScratchFolder folder;
  const std::string address = "file://" + (folder.path() / "rendezvous").string();
  fork_ranks(ranks, [&](int rank) {
    body(init({.address = address, .rank = rank, .world_size = ranks.size}));
  });
}

}  // namespace isograd::testing
