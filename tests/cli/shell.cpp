#include "cli/shell.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/ioctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <stdexcept>
#include <thread>

#include "base/deadline.h"
#include "base/text.h"

namespace isograd::cli::test {
namespace {

namespace fs = std::filesystem;

std::string contents(const fs::path& file) {
  std::ostringstream stream;
  stream << std::ifstream(file).rdbuf();
  return stream.str();
}

void write_program(const fs::path& file, std::string_view script) {
  std::ofstream(file) << "#!/bin/sh\n" << script << '\n';
  fs::permissions(file, fs::perms::owner_all);
}

std::string shell_word(std::string_view word) {
  std::string result = "'";
  for (const char c : word) {
    result += c == '\'' ? "'\\''" : std::string(1, c);
  }
  return result + "'";
}

/// Starts `sh` with the signals and descriptors of a fresh login, whatever the test inherited. As
/// it leads a new session, `terminal` becomes its controlling one.
pid_t start_session(std::string script, const fs::path& folder, const char* terminal) {
  posix_spawn_file_actions_t files;
  ::posix_spawn_file_actions_init(&files);
  ::posix_spawn_file_actions_addchdir_np(&files, folder.c_str());
  for (int stream = 0; const char* file : {"/dev/null", "out", "err"}) {
    ::posix_spawn_file_actions_addopen(&files, stream++, terminal != nullptr ? terminal : file,
                                       O_RDWR | O_CREAT, 0600);
  }
  ::posix_spawn_file_actions_addclosefrom_np(&files, 3);

  posix_spawnattr_t attributes;
  ::posix_spawnattr_init(&attributes);
  sigset_t all;
  ::sigfillset(&all);
  ::posix_spawnattr_setsigdefault(&attributes, &all);
  ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGDEF);

  std::string name = "sh";
  std::string option = "-c";
  const std::array<char*, 4> arguments{name.data(), option.data(), script.data(), nullptr};
  pid_t pid = 0;
  errno = ::posix_spawn(&pid, "/bin/sh", &files, &attributes, arguments.data(), environ);
  ::posix_spawnattr_destroy(&attributes);
  ::posix_spawn_file_actions_destroy(&files);
  if (pid == 0) {
    throw_system_error("start a shell");
  }
  return pid;
}

}  // namespace

bool eventually(const std::function<bool()>& condition) {
  const Deadline deadline(std::chrono::minutes(1));
  while (!condition()) {
    if (deadline.passed()) {
      return false;
    }
    std::this_thread::sleep_for(Milliseconds(5));
  }
  return true;
}

bool is_running(pid_t pid) {
  const std::string stat = contents(text("/proc/", pid, "/stat"));
  return !stat.empty() && stat.find(") Z ") == std::string::npos;
}

std::vector<std::string> lines(const std::string& text) {
  std::vector<std::string> result;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) {
    result.push_back(line);
  }
  return result;
}

std::string job(int ranks, std::string_view rank_script, std::string_view options) {
  return text("isograd run -n ", ranks, ' ', options, " sh -c ", shell_word(rank_script));
}

Shell::Shell(const std::string& script, Attach attach) {
  std::string pattern = fs::temp_directory_path() / "isograd-cli-XXXXXX";
  if (::mkdtemp(pattern.data()) == nullptr) {
    throw_system_error("create a folder");
  }
  folder_ = pattern;
  const fs::path helpers = folder_ / "helpers";
  fs::create_directory(helpers);
  write_program(helpers / "await", R"(until "$@"; do sleep 0.01; done)");
  write_program(helpers / "save_pid", R"(echo $PPID > "$1.new" && mv "$1.new" "$1")");

  if (attach == Attach::Terminal) {
    terminal_ = Descriptor(::posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC | O_NONBLOCK));
    if (!terminal_ || ::unlockpt(terminal_.get()) != 0) {
      throw_system_error("open a terminal");
    }
    resize(80);
  }
  const fs::path programs = fs::read_symlink("/proc/self/exe").parent_path();
  pid_ = start_session(
      text("PATH=", shell_word(programs.string() + ':' + helpers.string()), ":$PATH\n", script),
      folder_, terminal_ ? ::ptsname(terminal_.get()) : nullptr);
}

Shell::~Shell() {
  if (pid_ != 0) {
    ::kill(-pid_, SIGKILL);
    ::waitpid(pid_, nullptr, 0);
  }
  std::error_code ignored;
  fs::remove_all(folder_, ignored);
}

int Shell::wait() {
  int status = 0;
  const auto ended = [&] {
    screen();
    return ::waitpid(pid_, &status, WNOHANG) == pid_;
  };
  if (!eventually(ended)) {
    throw std::runtime_error(text("The script did not end. It printed: ", read("err"), screen_));
  }
  pid_ = 0;
  return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

void Shell::signal(int number) const {
  if (pid_ == 0 || ::kill(pid_, number) != 0) {
    throw std::runtime_error("The script has ended.");
  }
}

std::string Shell::read(const std::string& file) const {
  return contents(folder_ / file);
}

void Shell::touch(const std::string& file) const {
  std::ofstream(folder_ / file).flush();
}

pid_t Shell::marked(const std::string& name) const {
  if (!eventually([&] { return fs::exists(folder_ / name); })) {
    throw std::runtime_error(text("No process marked ", name, ". Errors: ", read("err")));
  }
  return std::stoi(read(name));
}

const std::string& Shell::screen() {
  std::array<char, 4096> buffer{};
  for (ssize_t count = 0; (count = ::read(terminal_.get(), buffer.data(), buffer.size())) > 0;) {
    screen_.append(buffer.data(), count);
  }
  return screen_;
}

bool Shell::shows(std::string_view text) {
  return eventually([&] { return screen().find(text) != std::string::npos; });
}

void Shell::type(std::string_view keys) const {
  if (::write(terminal_.get(), keys.data(), keys.size()) < 0) {
    throw_system_error("type");
  }
}

void Shell::resize(unsigned short columns) const {
  const winsize size{.ws_row = 24, .ws_col = columns};
  ::ioctl(terminal_.get(), TIOCSWINSZ, &size);
}

}  // namespace isograd::cli::test
