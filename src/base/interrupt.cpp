#include "base/interrupt.h"

#include <isograd/error.h>

#include <atomic>

#include "base/deadline.h"

namespace isograd {
namespace {

constexpr Milliseconds kInterval{50};

std::atomic<bool (*)()> host_check{nullptr};
thread_local int interruption_count = 0;

}  // namespace

void set_interrupt_check(bool (*check)()) {
  host_check = check;
}

bool is_interrupted() {
  thread_local Deadline next(Milliseconds::zero());
  const auto check = host_check.load();
  if (check == nullptr || !next.passed()) {
    return false;
  }
  next = Deadline(kInterval);
  const bool interrupted = check();
  interruption_count += interrupted ? 1 : 0;
  return interrupted;
}

int interruptions() {
  return interruption_count;
}

void check_interrupt() {
  if (is_interrupted()) {
    throw Error("A wait was interrupted.");
  }
}

}  // namespace isograd
