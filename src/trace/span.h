#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/deadline.h"

namespace isograd {

enum class Activity : std::uint8_t {
  Backward,
  Bucket,
  Call,
  Wait,
  Update,
  Pipeline,
  RemoteCall,
  /// Running another worker's call.
  Serving,
  /// Gathering the weights of a module.
  Unshard,
};

/// Shows its lifetime on the job's timeline and in torch's profiler, if either is recording.
/// Spans nest within a thread. Only that of `Activity::Backward` may end on another one.
class Span {
 public:
  static constexpr std::int64_t kNoNumber = -1;

  /// `number` distinguishes spans of the same name, such as the calls of one group.
  Span(Activity activity, std::string_view name, std::int64_t number = kNoNumber);
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;
  ~Span();

  /// Whether anything records the span. Only then is it worth finding its module.
  [[nodiscard]] bool is_recorded() const { return open_ != nullptr; }
  /// Names the module that a recorded span, and those inside it, work for.
  void set_module(std::string module);

  /// Leaves the calling thread's waits out of the time that the rank has spent waiting.
  static void mark_background_thread();

 private:
  struct Open;

  std::unique_ptr<Open> open_;
  /// Set for a wait.
  std::optional<Clock::time_point> wait_begin_;
};

/// The modules of a run of parameters, from the names of its first and its last: "blocks.0.up to
/// blocks.2.down".
std::string modules_between(const std::string& first, const std::string& last);

}  // namespace isograd
