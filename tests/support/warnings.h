#pragma once

#include <string>
#include <vector>

#include "base/descriptor.h"

namespace isograd::testing {

/// Takes the process's standard error while it lives.
class Warnings {
 public:
  Warnings();
  Warnings(const Warnings&) = delete;
  Warnings& operator=(const Warnings&) = delete;
  ~Warnings();

  /// The library's lines so far.
  [[nodiscard]] std::vector<std::string> lines() const;
  /// The same once there is one, or after much longer than that should take.
  [[nodiscard]] std::vector<std::string> await() const;

 private:
  Descriptor file_;
  Descriptor original_;
};

}  // namespace isograd::testing
