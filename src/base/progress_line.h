#pragma once

#include <atomic>
#include <cstdint>
#include <future>
#include <string>
#include <thread>

namespace isograd {

/// Shows on stderr how far a job on files has got, if stderr is a terminal and the job takes more
/// than a second. It redraws from a thread of its own, so its clock runs while a disk stalls.
class ProgressLine {
 public:
  /// `action` is a word such as "saving". With an empty one, nothing is shown.
  ProgressLine(std::string action, std::int64_t total_bytes);
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine();

  void advance(std::int64_t bytes) { done_bytes_ += bytes; }

 private:
  void draw_until(const std::future<void>& end) const;

  const std::string action_;
  const std::int64_t total_bytes_;
  std::atomic<std::int64_t> done_bytes_{0};
  std::promise<void> end_;
  std::thread thread_;
};

}  // namespace isograd
