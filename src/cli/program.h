#pragma once

#include <isograd/error.h>

#include <string>
#include <vector>

namespace isograd::cli {

/// A program cannot be started.
class ProgramError : public UsageError {
 public:
  /// The exit statuses that shells give these cases.
  static constexpr int kNotExecutable = 126;
  static constexpr int kNotFound = 127;

  ProgramError(int status, const std::string& message) : UsageError(message), status_(status) {}

  [[nodiscard]] int status() const { return status_; }

 private:
  int status_;
};

/// What to hand to `execve`.
struct Program {
  std::string path;
  std::vector<std::string> arguments;
};

/// Finds the first word of `command` as a shell would. A `.py` file that cannot run by itself is
/// given to the `python3` on PATH. Throws a `ProgramError`.
Program find_program(std::vector<std::string> command);

}  // namespace isograd::cli
