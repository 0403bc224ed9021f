#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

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

  /// Leaves the calling thread's waits out of the time that the rank has spent waiting.
  static void mark_background_thread();

 private:
  struct Open;

  std::unique_ptr<Open> open_;
};

}  // namespace isograd
