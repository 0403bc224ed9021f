#include "job/program_threads.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <filesystem>
#include <fstream>
#include <string>

#include "base/threads.h"

namespace isograd {
namespace {

/// How the threads of isograd, LibTorch, Gloo, CUDA, NCCL and io_uring are named.
constexpr std::array kLibraryPrefixes{kOwnThreadName, "pt_", "gloo_", "cuda", "NCCL", "iou-"};

bool search_threads() {
  int unknown = 0;
  std::error_code ignored;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task", ignored)) {
    std::string name;
    if (std::getline(std::ifstream(task.path() / "comm"), name) &&
        std::ranges::none_of(kLibraryPrefixes,
                             [&](const char* prefix) { return name.starts_with(prefix); })) {
      ++unknown;
    }
  }
  // OpenMP does not name its threads.
  return unknown > at::get_num_threads();
}

std::atomic<bool (*)()> thread_check{search_threads};

}  // namespace

bool program_has_other_threads() {
  return thread_check.load()();
}

void set_thread_check(bool (*check)()) {
  thread_check = check;
}

}  // namespace isograd
