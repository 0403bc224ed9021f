#include "trace/meter.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <utility>

#include "trace/recorder.h"

namespace isograd::trace {
namespace {

struct Meter {
  std::atomic<Clock::rep> waited{0};
  std::atomic<std::int64_t> bytes_sent{0};
  std::atomic<std::int64_t> steps{0};
  std::atomic<bool> is_in_step{true};

  std::mutex mutex;
  MeterReading last;
  /// Where `take_new_steps` goes on from.
  MeterReading taken;
};

Meter meter;

}  // namespace

StepTotals MeterReading::since(const MeterReading& earlier) const {
  using Seconds = std::chrono::duration<double>;
  const double seconds = Seconds(time - earlier.time).count();
  // Several threads may have waited at once.
  return {steps - earlier.steps, seconds,
          std::min(Seconds(waited - earlier.waited).count(), seconds),
          bytes_sent - earlier.bytes_sent};
}

void count_wait(Clock::duration time) {
  meter.waited += time.count();
}

void count_sent(std::int64_t bytes) {
  meter.bytes_sent += bytes;
}

void begin_step() {
  meter.is_in_step = true;
}

void end_step() {
  const std::scoped_lock lock(meter.mutex);
  meter.steps += meter.is_in_step.exchange(false) ? 1 : 0;
  meter.last = {Clock::now(), meter.steps, Clock::duration(meter.waited), meter.bytes_sent};
  if (meter.last.steps == 1) {
    meter.taken = meter.last;
  }
  if (Recorder* recorder = Recorder::active()) {
    recorder->add_step(meter.last);
  }
}

std::int64_t current_step() {
  return meter.steps - (meter.is_in_step ? 0 : 1);
}

std::int64_t steps_ended() {
  return meter.steps;
}

StepTotals take_new_steps() {
  const std::scoped_lock lock(meter.mutex);
  return meter.last.since(std::exchange(meter.taken, meter.last));
}

}  // namespace isograd::trace
