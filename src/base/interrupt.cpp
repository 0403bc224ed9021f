#include "base/interrupt.h"

#include <isograd/error.h>

#include <atomic>

#include "base/deadline.h"

namespace isograd {
namespace {

constexpr Milliseconds kInterval{50};

std::atomic<bool (*)()> host_check{nullptr};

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
  return check();
}

void check_interrupt() {
  if (is_interrupted()) {
    throw Error("A wait was interrupted.");
  }
}

}  // namespace isograd
