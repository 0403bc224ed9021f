#include "cli/output_queue.h"

#include <unistd.h>

#include <cerrno>
#include <climits>
#include <system_error>

#include "base/text.h"

namespace isograd::cli {

void OutputQueue::push(int stream, std::string_view text) {
  // O_NONBLOCK would also affect the shell that shares the stream, but a pipe that polls as
  // writable takes PIPE_BUF bytes without blocking.
  for (std::size_t start = 0; start < text.size(); start += PIPE_BUF) {
    queue_.push_back({stream, std::string(text.substr(start, PIPE_BUF))});
  }
  bytes_ += text.size();
}

void OutputQueue::write() {
  while (!queue_.empty()) {
    QueuedText& queued = queue_.front();
    const std::size_t done = write(queued);
    bytes_ -= done;
    queued.text.erase(0, done);
    if (!queued.text.empty()) {
      return;
    }
    queue_.pop_front();
  }
}

pollfd OutputQueue::awaited() const {
  return {.fd = queue_.empty() ? -1 : queue_.front().stream, .events = POLLOUT};
}

std::size_t OutputQueue::write(const QueuedText& queued) {
  if (failed_.contains(queued.stream)) {
    return queued.text.size();
  }
  pollfd stream{.fd = queued.stream, .events = POLLOUT};
  if (::poll(&stream, 1, 0) <= 0) {
    return 0;
  }
  const ssize_t written = ::write(queued.stream, queued.text.data(), queued.text.size());
  if (written >= 0) {
    return written;
  }
  const int error = errno;
  if (error == EAGAIN || error == EINTR) {
    return 0;
  }
  failed_.insert(queued.stream);
  if (error != EPIPE) {
    push(STDERR_FILENO, text("isograd: dropping the job's output from here on: ",
                             std::system_category().message(error), ".\n"));
  }
  return queued.text.size();
}

}  // namespace isograd::cli
