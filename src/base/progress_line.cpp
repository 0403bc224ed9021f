#include "base/progress_line.h"

#include <unistd.h>

#include <algorithm>
#include <iomanip>
#include <iostream>

#include "base/deadline.h"
#include "base/text.h"
#include "base/threads.h"

namespace isograd {
namespace {

constexpr Milliseconds kFirstDraw{1000};
constexpr Milliseconds kRedraw{250};

}  // namespace

ProgressLine::ProgressLine(std::string action, std::int64_t total_bytes)
    : action_(std::move(action)), total_bytes_(std::max<std::int64_t>(total_bytes, 1)) {
  if (!action_.empty() && ::isatty(STDERR_FILENO) == 1) {
    thread_ = start_thread([this, end = end_.get_future()] { draw_until(end); });
  }
}

ProgressLine::~ProgressLine() {
  if (thread_.joinable()) {
    end_.set_value();
    thread_.join();
  }
}

void ProgressLine::draw_until(const std::future<void>& end) const {
  const Clock::time_point start = Clock::now();
  const auto ends_within = [&](Milliseconds time) {
    return end.wait_for(time) == std::future_status::ready;
  };
  const auto line = [&] {
    const double share = static_cast<double>(done_bytes_) / static_cast<double>(total_bytes_);
    return text("\risograd: ", action_, " ", std::setw(3), static_cast<int>(100 * share), "% of ",
                byte_size(total_bytes_), ", ",
                std::chrono::floor<std::chrono::seconds>(Clock::now() - start).count(), " s");
  };
  if (ends_within(kFirstDraw)) {
    return;
  }
  std::cerr << line();
  while (!ends_within(kRedraw)) {
    std::cerr << line();
  }
  std::cerr << line() + "\n";
}

}  // namespace isograd
