#include "cli/output_forwarder.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <termios.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>

#include "base/text.h"
#include "cli/spawn.h"

namespace isograd::cli {
namespace {

/// How long an unfinished line is held back on a terminal: long enough for a line that is written
/// in parts, and short enough for a progress bar.
constexpr Milliseconds kHoldOnTerminal{50};
constexpr std::size_t kMostHeld = 1 << 20;
constexpr std::size_t kMostUnwritten = 1 << 20;
constexpr std::size_t kReadSize = 1 << 16;

bool same_file(int first, int second) {
  struct stat a = {};
  struct stat b = {};
  return ::fstat(first, &a) == 0 && ::fstat(second, &b) == 0 && a.st_dev == b.st_dev &&
         a.st_ino == b.st_ino;
}

/// A pseudo-terminal, or a plain pipe if the system has none left.
Pipe make_terminal() {
  constexpr int kFlags = O_RDWR | O_NOCTTY | O_CLOEXEC;
  Descriptor master(::posix_openpt(kFlags));
  std::array<char, 64> name{};
  if (!master || ::unlockpt(master.get()) != 0 ||
      ::ptsname_r(master.get(), name.data(), name.size()) != 0) {
    return make_pipe();
  }
  Descriptor slave(::open(name.data(), kFlags));
  termios settings{};
  if (!slave || ::tcgetattr(slave.get(), &settings) != 0) {
    return make_pipe();
  }
  // The real terminal turns "\n" into "\r\n".
  settings.c_oflag &= ~OPOST;
  ::tcsetattr(slave.get(), TCSANOW, &settings);
  return {std::move(master), std::move(slave)};
}

}  // namespace

OutputForwarder::OutputForwarder() {
  destinations_.push_back({STDOUT_FILENO, ::isatty(STDOUT_FILENO) == 1});
  if (!same_file(STDOUT_FILENO, STDERR_FILENO)) {
    destinations_.push_back({STDERR_FILENO, ::isatty(STDERR_FILENO) == 1});
  }
}

RankOutput OutputForwarder::connect(int rank) {
  const std::string label = text('[', rank, "] ");
  return {add_source(0, label), destinations_.size() > 1 ? add_source(1, label) : Descriptor()};
}

void OutputForwarder::pump(int wake, Milliseconds limit) {
  const bool has_room = queue_.bytes() < kMostUnwritten;
  std::vector<pollfd> awaited;
  for (const RankStream& source : sources_) {
    awaited.push_back({.fd = has_room ? source.input.get() : -1, .events = POLLIN});
    if (has_room && source.show_at) {
      limit = std::min(limit, source.show_at->remaining());
    }
  }
  awaited.push_back(queue_.awaited());
  awaited.push_back({.fd = wake, .events = POLLIN});
  if (::poll(awaited.data(), awaited.size(), static_cast<int>(limit.count())) < 0) {
    if (errno != EINTR) {
      throw_system_error("wait for the ranks");
    }
    return;
  }

  for (std::size_t i = 0; i < sources_.size(); ++i) {
    RankStream& source = sources_[i];
    if (awaited[i].revents != 0) {
      read(source);
    }
    if (has_room && source.show_at && source.show_at->passed()) {
      release(source, source.held.size());
    }
  }
  queue_.write();
}

void OutputForwarder::disconnect() {
  for (RankStream& source : sources_) {
    while (source.input && read(source)) {
    }
    release(source, source.held.size());
  }
  sources_.clear();
  for (Destination& destination : destinations_) {
    queue_.push(destination.stream, destination.labeller.end_line());
  }
}

void OutputForwarder::announce(std::string_view message) {
  Destination& destination = destinations_.back();
  queue_.push(destination.stream, destination.labeller.add("isograd: ", text(message, '\n')));
}

void OutputForwarder::resize() const {
  for (const RankStream& source : sources_) {
    resize(source);
  }
}

Descriptor OutputForwarder::add_source(std::size_t destination, const std::string& label) {
  Pipe pipe = destinations_[destination].is_terminal ? make_terminal() : make_pipe();
  ::fcntl(pipe.read.get(), F_SETFL, O_NONBLOCK);
  sources_.push_back({.input = std::move(pipe.read), .destination = destination, .label = label});
  resize(sources_.back());
  return std::move(pipe.write);
}

void OutputForwarder::resize(const RankStream& source) const {
  winsize size{};
  if (::ioctl(destinations_[source.destination].stream, TIOCGWINSZ, &size) == 0 &&
      size.ws_col > source.label.size()) {
    size.ws_col -= source.label.size();
    ::ioctl(source.input.get(), TIOCSWINSZ, &size);
  }
}

bool OutputForwarder::read(RankStream& source) {
  std::array<char, kReadSize> buffer;
  const ssize_t count = TEMP_FAILURE_RETRY(::read(source.input.get(), buffer.data(), kReadSize));
  if (count <= 0) {
    // A terminal reports its end as EIO.
    if (count == 0 || errno != EAGAIN) {
      source.input = Descriptor();
      release(source, source.held.size());
    }
    return false;
  }
  source.held.append(buffer.data(), count);
  release(source, finished_length(source.held));
  if (source.held.size() > kMostHeld) {
    release(source, source.held.size());
  }
  if (destinations_[source.destination].is_terminal && !source.held.empty() && !source.show_at) {
    source.show_at.emplace(kHoldOnTerminal);
  }
  return true;
}

void OutputForwarder::release(RankStream& source, std::size_t length) {
  if (length == 0) {
    return;
  }
  Destination& destination = destinations_[source.destination];
  const std::string_view part(source.held.data(), length);
  queue_.push(destination.stream, destination.labeller.add(source.label, part));
  source.held.erase(0, length);
  source.show_at.reset();
}

}  // namespace isograd::cli
