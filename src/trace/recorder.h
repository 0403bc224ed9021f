#pragma once

#include <unistd.h>

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "base/deadline.h"
#include "base/process.h"
#include "trace/meter.h"
#include "trace/timeline.h"

namespace isograd::trace {

/// A span, from the moment and on the thread on which this is made.
struct Event {
  const char* category = "";
  std::string name;
  std::optional<std::int64_t> number;
  /// Empty if the span works for no particular module.
  std::string module;
  int thread = ::gettid();
  bool is_wait = false;
  /// Whether it adds to the time that the rank has spent waiting.
  bool counts = false;
  Clock::time_point begin = Clock::now();
};

/// Puts a process's spans on the timeline, in batches. It never waits for another rank, and a file
/// that fails costs only a warning. Thread-safe.
class Recorder {
 public:
  /// Starts recording to `path`, until every handle that this has returned is destroyed or the
  /// process exits. If it is recording already, the earlier rank and size stay. The last rank to
  /// end prints a summary. Returns null for an empty `path`.
  static std::shared_ptr<void> start(const std::string& path, int rank, int size);
  /// Null unless this process is recording. A recorder is never destroyed.
  static Recorder* active();

  void add(const Event& event) noexcept;
  /// For the summary.
  void add_step(const MeterReading& reading) noexcept;
  /// Writes the buffered spans if they are due. A blocked thread calls it, so that the trace of a
  /// job that is killed there shows how it got there.
  void flush_if_due() noexcept;

 private:
  /// Whether one of the process's jobs is ending, or all of them at exit.
  enum class Leaving : std::uint8_t { One, All };
  struct Tally {
    std::optional<Clock::time_point> first;
    Clock::time_point last;
    Clock::duration waited{};
    /// At the ends of the first and the last step.
    std::optional<MeterReading> first_step;
    MeterReading last_step;

    /// From the end of the first step, which leaves start-up out. With fewer than two steps, from
    /// the first span to the last.
    [[nodiscard]] StepTotals totals() const;
  };

  void begin(const std::string& path, int rank, int size);
  void end(Leaving leaving) noexcept;
  /// These need the lock.
  void buffer(const Event& event, Clock::time_point end);
  void flush(Clock::time_point now) noexcept;

  const Origin origin_;
  std::mutex mutex_;
  int jobs_ = 0;
  /// Set while it records.
  std::optional<Timeline> timeline_;
  std::string last_path_;
  int rank_ = 0;
  int size_ = 0;
  /// The timeline's time zero, on this host's steady clock.
  Clock::time_point zero_;
  Tally tally_;
  bool takes_events_ = false;
  std::string events_;
  Clock::time_point flush_at_;
};

}  // namespace isograd::trace
