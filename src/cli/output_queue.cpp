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
    pieces_.push_back({stream, std::string(text.substr(start, PIPE_BUF))});
  }
  bytes_ += text.size();
}

void OutputQueue::write() {
  while (!pieces_.empty()) {
    Piece& piece = pieces_.front();
    const std::size_t done = write(piece);
    bytes_ -= done;
    piece.text.erase(0, done);
    if (!piece.text.empty()) {
      return;
    }
    pieces_.pop_front();
  }
}

pollfd OutputQueue::awaited() const {
  return {.fd = pieces_.empty() ? -1 : pieces_.front().stream, .events = POLLOUT};
}

std::size_t OutputQueue::write(const Piece& piece) {
  if (failed_.contains(piece.stream)) {
    return piece.text.size();
  }
  pollfd stream{.fd = piece.stream, .events = POLLOUT};
  if (::poll(&stream, 1, 0) <= 0) {
    return 0;
  }
  const ssize_t written = ::write(piece.stream, piece.text.data(), piece.text.size());
  if (written >= 0) {
    return written;
  }
  const int error = errno;
  if (error == EAGAIN || error == EINTR) {
    return 0;
  }
  failed_.insert(piece.stream);
  if (error != EPIPE) {
    push(STDERR_FILENO, text("isograd: dropping the job's output from here on: ",
                             std::system_category().message(error), ".\n"));
  }
  return piece.text.size();
}

}  // namespace isograd::cli
