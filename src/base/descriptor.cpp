#include "base/descriptor.h"

#include <isograd/error.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "base/text.h"

namespace isograd {

void throw_system_error(std::string_view action) {
  const std::string reason = std::system_category().message(errno);
  throw Error(text("Could not ", action, ": ", reason, "."));
}

Descriptor::~Descriptor() {
  if (fd_ >= 0) {
    ::close(fd_);
  }
}

}  // namespace isograd
