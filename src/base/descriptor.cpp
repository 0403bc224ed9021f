#include "base/descriptor.h"

#include <isograd/error.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <vector>

#include "base/text.h"

namespace isograd {

void throw_system_error(std::string_view action) {
  const std::string reason = std::system_category().message(errno);
  throw Error(text("Could not ", action, ": ", reason, "."));
}

void require_descriptors(int count, std::string_view purpose) {
  std::vector<Descriptor> trial;
  while (std::ssize(trial) < count) {
    if (!trial.emplace_back(::eventfd(0, EFD_CLOEXEC))) {
      rlimit limit{};
      ::getrlimit(RLIMIT_NOFILE, &limit);
      throw Error(text("Too many open files: ", purpose, " needs ", count,
                       " file descriptors, but only ", trial.size() - 1, " of ", limit.rlim_cur,
                       " are free. Raise the limit with ulimit -n, or destroy unused groups."));
    }
  }
}

Descriptor::~Descriptor() {
  if (fd_ >= 0) {
    ::close(fd_);
  }
}

}  // namespace isograd
