#include "trace/recorder.h"

#include <nlohmann/json.hpp>

#include <atomic>
#include <iomanip>
#include <iostream>

#include "base/text.h"

namespace isograd::trace {
namespace {

using Nanoseconds = std::chrono::nanoseconds;

constexpr std::size_t kBatchBytes = std::size_t{256} << 10;
constexpr Milliseconds kBatchTime{1000};
/// About the most that Perfetto opens in a browser.
constexpr std::int64_t kMostBytes = std::int64_t{1} << 30;
constexpr std::size_t kMostBacklog = 256 * kBatchBytes;
/// Shorter waits are counted but not shown, since a large collective has one for each chunk.
constexpr std::chrono::microseconds kShortestShownWait{20};

std::atomic<Recorder*> recording{nullptr};

/// Formats `time` without rounding, which could make a span stick out of the one around it.
std::string microseconds(Nanoseconds time) {
  const std::int64_t count = std::max<std::int64_t>(time.count(), 0);
  return std::to_string(count / 1000) + "." + std::to_string(1000 + (count % 1000)).substr(1);
}

std::string percent(double share) {
  return text(std::fixed, std::setprecision(1), 100 * share, "%");
}

std::string json_string(const std::string& value) {
  return nlohmann::json(value).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::string summary_of(const Totals& totals, const std::string& path, int size) {
  const std::string ranks =
      totals.ranks >= size
          ? text(size, size == 1 ? " rank" : " ranks")
          : text(totals.ranks, " of ", size, " ranks (the others died, or do not share the file)");
  const std::string step =
      totals.steps == 0
          ? ""
          : text("A step took ", std::fixed, std::setprecision(1),
                 1000 * totals.seconds / static_cast<double>(totals.steps), " ms and sent ",
                 byte_size(totals.bytes_sent / totals.steps), " per rank. ");
  return text("isograd: ", ranks, " spent ",
              percent(totals.seconds > 0 ? totals.waited / totals.seconds : 0),
              " of the time waiting. The slowest was rank ", totals.slowest, ", which waited ",
              percent(totals.slowest_share), ". ", step, "The timeline is in ", path, "\n");
}

}  // namespace

std::shared_ptr<void> Recorder::start(const std::string& path, int rank, int size) {
  if (path.empty()) {
    return nullptr;
  }
  static std::mutex mutex;
  static Recorder* recorder = nullptr;
  const std::scoped_lock lock(mutex);
  if (recorder == nullptr || !recorder->origin_.is_this_process()) {
    recorder = new Recorder;
  }
  struct Recording {
    explicit Recording(Recorder& own) : recorder(own), at_exit([&own] { own.end(Leaving::All); }) {}
    Recording(const Recording&) = delete;
    Recording& operator=(const Recording&) = delete;
    ~Recording() { recorder.end(Leaving::One); }

    Recorder& recorder;
    AtExit at_exit;
  };
  recorder->begin(path, rank, size);
  return make_process_local<Recording>(*recorder);
}

Recorder* Recorder::active() {
  Recorder* recorder = recording.load(std::memory_order_acquire);
  return recorder != nullptr && recorder->origin_.is_this_process() ? recorder : nullptr;
}

void Recorder::begin(const std::string& path, int rank, int size) {
  const std::scoped_lock lock(mutex_);
  if (timeline_) {
    ++jobs_;
    return;
  }
  timeline_.emplace(
      path, path == last_path_ ? Timeline::Opening::Continued : Timeline::Opening::AfreshIfUnused);
  last_path_ = path;
  rank_ = rank;
  size_ = size;
  // Hosts agree only on the time of day, which may jump, so it is read once.
  zero_ = Clock::now() - (std::chrono::system_clock::now().time_since_epoch() -
                          std::chrono::microseconds(timeline_->origin()));
  tally_ = {};
  takes_events_ = true;
  events_ = text(",\n", R"({"ph":"M","name":"process_name","pid":)", rank,
                 R"(,"args":{"name":"rank )", rank, R"("}})");
  flush_at_ = {};
  ++jobs_;
  recording.store(this, std::memory_order_release);
}

void Recorder::add(const Event& event) noexcept {
  const Clock::time_point end = Clock::now();
  const std::scoped_lock lock(mutex_);
  if (!timeline_) {
    return;
  }
  // Start-up, in which a rank may still be loading its libraries, says nothing about training.
  if (!event.is_wait || tally_.first) {
    tally_.first = tally_.first.value_or(end);
    tally_.last = std::max(tally_.last, end);
    if (event.counts) {
      tally_.waited += end - std::min(end, std::max(event.begin, *tally_.first));
    }
  }
  if (takes_events_ && (!event.is_wait || end - event.begin >= kShortestShownWait)) {
    buffer(event, end);
  }
  flush(end);
}

void Recorder::add_step(const MeterReading& reading) noexcept {
  const std::scoped_lock lock(mutex_);
  if (!tally_.first_step || tally_.first_step->steps == reading.steps) {
    tally_.first_step = reading;
  }
  tally_.last_step = reading;
}

StepTotals Recorder::Tally::totals() const {
  if (first_step && last_step.steps > first_step->steps) {
    return last_step.since(*first_step);
  }
  return MeterReading{.time = last, .waited = waited}.since({.time = first.value_or(last)});
}

void Recorder::flush_if_due() noexcept {
  const std::scoped_lock lock(mutex_);
  if (timeline_) {
    flush(Clock::now());
  }
}

void Recorder::buffer(const Event& event, Clock::time_point end) {
  events_ +=
      ",\n"
      R"({"ph":"X","cat":")";
  events_ += event.category + (R"(","name":)" + json_string(event.name));
  events_ += R"(,"pid":)" + std::to_string(rank_) + R"(,"tid":)" + std::to_string(event.thread);
  events_ += R"(,"ts":)" + microseconds(event.begin - zero_);
  events_ += R"(,"dur":)" + microseconds(end - event.begin);
  events_ += R"(,"args":{"step":)" + std::to_string(current_step());
  events_ += event.number ? R"(,"number":)" + std::to_string(*event.number) : "";
  events_ += event.module.empty() ? "}}" : R"(,"module":)" + json_string(event.module) + "}}";
}

void Recorder::flush(Clock::time_point now) noexcept {
  if (events_.empty() || (events_.size() < kBatchBytes && now < flush_at_)) {
    return;
  }
  std::string problem;
  try {
    if (timeline_->bytes() >= kMostBytes) {
      problem = "It has reached 1 GiB. Trace fewer steps.";
    } else if (timeline_->try_append(events_)) {
      events_.clear();
      flush_at_ = now + kBatchTime;
    } else if (events_.size() >= kMostBacklog) {
      problem = "Another process keeps it locked.";
    }
  } catch (const std::exception& error) {
    problem = error.what();
  }
  if (!problem.empty()) {
    takes_events_ = false;
    events_.clear();
    warn(text("The trace ", timeline_->path(), " ends here. ", problem));
  }
}

void Recorder::end(Leaving leaving) noexcept {
  const std::scoped_lock lock(mutex_);
  if ((leaving == Leaving::One && --jobs_ > 0) || !timeline_) {
    return;
  }
  recording.store(nullptr);
  const StepTotals own = tally_.totals();
  const double share = own.waiting_share();
  try {
    const auto totals = timeline_->close(events_, [&](Totals& all) {
      if (all.ranks++ == 0 || share < all.slowest_share) {
        all.slowest = rank_;
        all.slowest_share = share;
      }
      all.seconds += own.seconds;
      all.waited += own.waited;
      all.steps += own.steps;
      all.bytes_sent += own.bytes_sent;
    });
    if (totals) {
      std::cerr << summary_of(*totals, timeline_->path(), size_);
    }
  } catch (const std::exception& error) {
    warn(text("The trace ", timeline_->path(), " lacks the end of rank ", rank_, ". ",
              error.what()));
  }
  timeline_.reset();
}

}  // namespace isograd::trace
