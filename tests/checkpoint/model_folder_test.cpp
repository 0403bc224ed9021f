#include <ATen/ops/full.h>
#include <fcntl.h>
#include <isograd/error.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <functional>

#include "checkpoint/json.h"
#include "checkpoint/safetensors_reader.h"
#include "checkpoint/save_pretrained.h"
#include "checkpoint/trainer.h"
#include "support/ranks.h"

namespace {

/// Runs after each call that changes a name in a folder, and so sees what a kill there would leave.
std::function<void()> after_name_change;
bool has_hard_links = true;

int observed(int result) {
  const int cause = errno;
  if (after_name_change) {
    after_name_change();
  }
  errno = cause;
  return result;
}

}  // namespace

// These take the place of the C library's in this program.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" int rename(const char* from, const char* to) noexcept {
  return observed(::renameat(AT_FDCWD, from, AT_FDCWD, to));
}

extern "C" int unlink(const char* path) noexcept {
  return observed(::unlinkat(AT_FDCWD, path, 0));
}

extern "C" int link(const char* from, const char* to) noexcept {
  errno = EPERM;
  return has_hard_links ? observed(::linkat(AT_FDCWD, from, AT_FDCWD, to, 0)) : -1;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

namespace isograd::testing {
namespace {

/// A model of four tensors that are all filled with `value`.
struct Release {
  std::int64_t value = 0;
  int shards = 1;
  std::string config;

  void save_to(const std::filesystem::path& folder) const {
    checkpoint::TrainingState training{.model = std::vector<checkpoint::ModelEntry>()};
    checkpoint::ExportedTensors tensors;
    for (const char* name : {"a", "b", "c", "d"}) {
      training.model->push_back(
          {name, checkpoint::ModelEntry::Role::Buffer, at::full({1}, value, at::kLong)});
      tensors[name] = {name, ""};
    }
    checkpoint::save_pretrained(folder, training, tensors,
                                {.files = {{"config", config}}, .config = "config"}, 32 / shards);
  }

  [[nodiscard]] bool is_in(const std::filesystem::path& folder) const {
    try {
      const checkpoint::SafetensorsReader reader(folder);
      const at::Tensor read = at::full({4}, -1, at::kLong);
      std::int64_t next = 0;
      for (const auto& [name, stored] : reader.tensors()) {
        reader.read(name, 0, read.narrow(0, next++, 1));
      }
      return read.eq(value).all().item<bool>() &&
             checkpoint::read_json_file(folder / "config") == config;
    } catch (const Error&) {
      return false;
    }
  }
};

struct ModelFolder : ::testing::TestWithParam<bool> {
  ModelFolder() { has_hard_links = GetParam(); }
  ~ModelFolder() override {
    has_hard_links = true;
    after_name_change = nullptr;
  }

  const ScratchFolder scratch;
  const std::filesystem::path folder = scratch.path() / "model";
};
INSTANTIATE_TEST_SUITE_P(HardLinks, ModelFolder, ::testing::Bool());

TEST_P(ModelFolder, HoldsTheOldModelOrTheNewAtEveryMoment) {
  const std::vector<Release> releases{{1, 2, "x"}, {2, 2, "x"}, {3, 2, "x"}, {4, 4, "x"},
                                      {5, 1, "x"}, {6, 1, "x"}, {7, 2, "x"}, {8, 2, "y"},
                                      {9, 1, "z"}, {10, 4, "x"}};
  const Release* last = nullptr;
  for (const Release& next : releases) {
    SCOPED_TRACE(next.value);
    int old_moments = 0;
    int new_moments = 0;
    after_name_change = [&] {
      if (next.is_in(folder)) {
        ++new_moments;
      } else if (last != nullptr ? last->is_in(folder) : !std::filesystem::exists(folder)) {
        EXPECT_EQ(new_moments, 0);
        ++old_moments;
      } else {
        EXPECT_TRUE(last != nullptr && last->config != next.config);
        EXPECT_FALSE(std::filesystem::exists(folder / "config"));
      }
    };
    next.save_to(folder);
    after_name_change = nullptr;

    EXPECT_GT(old_moments, 0);
    EXPECT_GT(new_moments, 0);
    EXPECT_TRUE(next.is_in(folder));
    // The folder, its config, the weights, and the index of several.
    EXPECT_EQ(tree_of(scratch.path()).size(), 2 + next.shards + (next.shards > 1 ? 1 : 0));
    if (has_hard_links && next.shards == 2) {
      EXPECT_TRUE(std::filesystem::exists(folder / "model-00002-of-00002.safetensors"));
    }
    last = &next;
  }
}

TEST_P(ModelFolder, IsCleanedUpAfterAKill) {
  const Release last{99, 2, "x"};
  // The first kill comes before the folder exists, and the others while its model is replaced.
  for (const int changes : {1, 4, 5, 7, 9}) {
    fork_ranks({.killed = {0}}, [&](int) {
      after_name_change = [left = changes]() mutable {
        if (--left == 0) {
          std::raise(SIGKILL);
        }
      };
      Release{1, 2, "x"}.save_to(folder);
    });
    std::filesystem::create_directory(folder);
    last.save_to(folder);
    EXPECT_TRUE(last.is_in(folder));
    EXPECT_EQ(tree_of(scratch.path()).size(), 5);
  }
}

TEST_P(ModelFolder, LetsUnrelatedProcessesTakeTurns) {
  fork_ranks({.size = 3}, [&](int rank) {
    for (const int shards : {2, 1, 4, 2}) {
      Release{7, shards, std::to_string(rank)}.save_to(folder);
    }
  });
  EXPECT_TRUE((Release{7, 2, checkpoint::read_json_file(folder / "config")}.is_in(folder)));
  EXPECT_EQ(tree_of(scratch.path()).size(), 5);
}

}  // namespace
}  // namespace isograd::testing
