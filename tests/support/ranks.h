#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <isograd/error.h>
#include <isograd/group.h>

#include <filesystem>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

namespace isograd::testing {

/// A new folder, which is removed with its contents.
class ScratchFolder {
 public:
  ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

struct Ranks {
  int size = 1;
  /// Set in every rank.
  std::map<std::string, std::string> environment;
  /// The ranks that the test ends with SIGKILL.
  std::set<int> killed;
  /// Each rank's host, 0 or 1, if they are to be on two. Where they cannot be, the test is
  /// skipped, or fails if ISOGRAD_REQUIRE_HOSTS is 1.
  std::vector<int> hosts;
};

/// Forks one process per rank, with one thread each, and runs `body` with the rank in it. The test
/// fails if an expectation fails in one, or if one throws, crashes or hangs. The test's own process
/// must have started no thread, which rules out running large LibTorch operations in it.
void fork_ranks(const Ranks& ranks, const std::function<void(int)>& body);

/// As `fork_ranks`, with the ranks joined into a world.
void run_ranks(const Ranks& ranks, const std::function<void(const Group&)>& body);

/// The message of the `Expected` that `action` throws. Any other outcome fails the test.
template <typename Expected, typename Action>
std::string error_of(const Action& action) {
  try {
    action();
    ADD_FAILURE() << "Nothing was thrown.";
  } catch (const Expected& error) {
    return error.what();
  } catch (const std::exception& error) {
    ADD_FAILURE() << "Another type of error was thrown: " << error.what();
  }
  return {};
}

}  // namespace isograd::testing
