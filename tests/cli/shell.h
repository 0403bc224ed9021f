#pragma once

#include <sys/types.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "base/descriptor.h"

namespace isograd::cli::test {

/// Waits for `condition` for much longer than it should ever take.
[[nodiscard]] bool eventually(const std::function<bool()>& condition);

[[nodiscard]] bool is_running(pid_t pid);

std::vector<std::string> lines(const std::string& text);

/// The command that runs `ranks` ranks of the shell script `rank_script`.
std::string job(int ranks, std::string_view rank_script, std::string_view options = "");

/// A shell script that runs in an empty folder and a session of its own, with the `isograd` under
/// test first on PATH. It and its children can call `await COMMAND…`, which retries until the
/// command succeeds, and `save_pid NAME`, which puts the caller's process id in the file NAME.
class Shell {
 public:
  enum class Attach : std::uint8_t { Files, Terminal };

  explicit Shell(const std::string& script, Attach attach = Attach::Files);
  Shell(const Shell&) = delete;
  Shell& operator=(const Shell&) = delete;
  ~Shell();

  /// Waits for the end. Returns the exit status, or minus the signal that killed the script.
  int wait();
  void signal(int number) const;

  /// With `Attach::Files`, stdout and stderr are the files "out" and "err".
  [[nodiscard]] std::string read(const std::string& file) const;
  void touch(const std::string& file) const;
  /// Waits for a `save_pid`, and returns its process id.
  [[nodiscard]] pid_t marked(const std::string& name) const;

  /// With `Attach::Terminal`: all that was printed so far, and the keyboard.
  const std::string& screen();
  [[nodiscard]] bool shows(std::string_view text);
  void type(std::string_view keys) const;
  void resize(unsigned short columns) const;

 private:
  std::filesystem::path folder_;
  Descriptor terminal_;
  std::string screen_;
  pid_t pid_ = 0;
};

}  // namespace isograd::cli::test
