#pragma once

#include <functional>
#include <span>

#include "base/deadline.h"
#include "job/deadlock.h"

namespace isograd {

class Job;

/// Keeps a loop that waits for other ranks from hanging. The loop sleeps for at most `kPoll`, and
/// calls `check` whenever its condition is still false.
class Wait {
 public:
  static constexpr Milliseconds kPoll{20};

  /// `target` describes what is awaited. It is called only if the wait grows long.
  Wait(Job& job, Milliseconds timeout, std::function<WaitTarget()> target);
  Wait(const Wait&) = delete;
  Wait& operator=(const Wait&) = delete;
  ~Wait();

  /// Throws the job's failure, and fails the job at the deadline. `late` are the ranks of the job
  /// that are still awaited, if they are known.
  void check(std::span<const int> late);
  /// The part of `check` that never throws. It reports a long wait to the coordinator, which looks
  /// for a deadlock and later names the late ranks. No lock may be held.
  void watch();
  /// The part of `watch` that fails the job if the user has interrupted this thread.
  void heed_interrupt();

  /// Declares the calling thread a background thread. The program goes on while it waits, so its
  /// waits are left out of deadlock detection.
  static void mark_background_thread();
  [[nodiscard]] static bool on_background_thread();

 private:
  Job& job_;
  std::function<WaitTarget()> target_;
  Deadline deadline_;
  Deadline report_at_;
  Deadline overdue_at_;
  Deadline count_threads_at_{Milliseconds::zero()};
  bool reported_ = false;
  bool is_overdue_ = false;
};

}  // namespace isograd
