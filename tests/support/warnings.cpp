#include "support/warnings.h"

#include <sys/mman.h>
#include <unistd.h>

#include <fstream>
#include <thread>

#include "base/deadline.h"
#include "base/text.h"

namespace isograd::testing {

Warnings::Warnings() : file_(::memfd_create("warnings", 0)), original_(::dup(STDERR_FILENO)) {
  ::dup2(file_.get(), STDERR_FILENO);
}

Warnings::~Warnings() {
  ::dup2(original_.get(), STDERR_FILENO);
}

std::vector<std::string> Warnings::lines() const {
  std::ifstream file(text("/proc/self/fd/", file_.get()));
  std::vector<std::string> lines;
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with("isograd: ")) {
      lines.push_back(line);
    }
  }
  return lines;
}

std::vector<std::string> Warnings::await() const {
  for (const Deadline deadline(std::chrono::seconds(30)); lines().empty() && !deadline.passed();) {
    std::this_thread::sleep_for(Milliseconds(5));
  }
  return lines();
}

}  // namespace isograd::testing
