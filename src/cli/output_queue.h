#pragma once

#include <poll.h>

#include <deque>
#include <set>
#include <string>
#include <string_view>

namespace isograd::cli {

/// Text on its way to this process's stdout and stderr. It is written in order and without
/// blocking, so that a reader that stalls cannot keep the launcher from stopping the job. Text for
/// a stream that has failed, such as a pipe to `head`, is dropped.
class OutputQueue {
 public:
  void push(int stream, std::string_view text);
  /// Writes as much as the streams take now.
  void write();

  /// What to poll for before the next `write`. `poll` skips it if the queue is empty.
  [[nodiscard]] pollfd awaited() const;
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

 private:
  struct QueuedText {
    int stream;
    std::string text;
  };

  /// Returns how many bytes of `queued` were written or dropped.
  std::size_t write(const QueuedText& queued);

  std::deque<QueuedText> queue_;
  std::size_t bytes_ = 0;
  std::set<int> failed_;
};

}  // namespace isograd::cli
