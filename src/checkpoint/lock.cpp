#include "checkpoint/lock.h"

#include <fcntl.h>
#include <isograd/error.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <thread>

#include "base/interrupt.h"
#include "base/text.h"

namespace isograd::checkpoint {
namespace {

constexpr Milliseconds kPollInterval{5};

void check_deadline(const Deadline& deadline, const Path& folder) {
  if (deadline.passed()) {
    throw Error(text("Another process has been saving or loading ", folder, " for ",
                     deadline.seconds(), " s. End it, or use another path."));
  }
}

void acquire(const Descriptor& file, int mode, const Path& folder, const Deadline& deadline) {
  while (::flock(file.get(), mode | LOCK_NB) != 0 && (errno == EWOULDBLOCK || errno == EINTR)) {
    check_deadline(deadline, folder);
    check_interrupt();
    std::this_thread::sleep_for(kPollInterval);
  }
}

bool is_still_at(const Descriptor& file, const Path& path) {
  struct stat opened{};
  struct stat named{};
  return ::fstat(file.get(), &opened) == 0 && ::stat(path.c_str(), &named) == 0 &&
         opened.st_dev == named.st_dev && opened.st_ino == named.st_ino;
}

}  // namespace

FolderLock FolderLock::to_read(const Path& folder, const Deadline& deadline) {
  Descriptor file(::open((folder / kFileName).c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (file) {
    acquire(file, LOCK_SH, folder, deadline);
  }
  return FolderLock(std::move(file));
}

std::optional<FolderLock> FolderLock::to_write(const Path& folder, const Deadline& deadline) {
  const Path path = folder / kFileName;
  const std::string action = text("open ", path);
  Descriptor file(::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666));
  if (!file) {
    if (errno == ENOENT && !deadline.passed()) {
      return std::nullopt;
    }
    throw_system_error(action);
  }
  acquire(file, LOCK_EX, folder, deadline);
  FolderLock lock(std::move(file));
  if (is_still_at(lock.file_, path)) {
    return lock;
  }
  check_deadline(deadline, folder);
  return std::nullopt;
}

void FolderLock::revoke(const Path& folder) {
  const Path path = folder / kFileName;
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (file && ::flock(file.get(), LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    ::unlink(path.c_str());
  }
}

bool FolderLock::is_held_at(const Path& folder) const {
  return is_still_at(file_, folder / kFileName);
}

FolderLock::~FolderLock() {
  // Closing is not enough if a forked child has inherited the descriptor.
  if (file_) {
    ::flock(file_.get(), LOCK_UN);
  }
}

}  // namespace isograd::checkpoint
