#include "elastic/port_claim.h"

#include <fcntl.h>
#include <isograd/error.h>
#include <sys/stat.h>

#include "base/network.h"
#include "base/text.h"
#include "job/placement.h"

namespace isograd::elastic {
namespace {

Descriptor open_lock_file() {
  try {
    return Descriptor(
        ::open(private_file("ports").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, S_IRUSR | S_IWUSR));
  } catch (const UsageError&) {
    return {};
  }
}

/// Even, and not negative. Containers may share the file but have ports of their own.
off_t offset_of(std::uint16_t port) {
  return static_cast<off_t>(std::hash<std::string>()(text(host_identity(), " ", port)) >> 2 << 1);
}

struct flock lock_of(std::int16_t type, off_t offset) {
  return {.l_type = type, .l_whence = SEEK_SET, .l_start = offset, .l_len = 1};
}

/// False only if another process's lock is in the way.
bool set_lock(const Descriptor& file, std::int16_t type, off_t offset) {
  const struct flock lock = lock_of(type, offset);
  return ::fcntl(file.get(), F_SETLK, &lock) == 0 || (errno != EAGAIN && errno != EACCES);
}

}  // namespace

PortClaim::PortClaim(std::uint16_t port) : file_(open_lock_file()), offset_(offset_of(port)) {}

void PortClaim::hold() const {
  set_lock(file_, F_RDLCK, offset_);
}

std::optional<pid_t> PortClaim::other_holder() const {
  struct flock lock = lock_of(F_WRLCK, offset_);
  const bool is_held = ::fcntl(file_.get(), F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
  return is_held ? std::optional(lock.l_pid) : std::nullopt;
}

bool PortClaim::try_take_turn() const {
  return set_lock(file_, F_WRLCK, offset_ + 1);
}

void PortClaim::end_turn() const {
  set_lock(file_, F_UNLCK, offset_ + 1);
}

}  // namespace isograd::elastic
