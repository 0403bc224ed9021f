#include "cli/spawn.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <string_view>
#include <system_error>
#include <tuple>
#include <vector>

#include "base/text.h"

namespace isograd::cli {
namespace {

std::vector<char*> null_terminated(const std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (const std::string& word : words) {
    pointers.push_back(const_cast<char*>(word.c_str()));
  }
  pointers.push_back(nullptr);
  return pointers;
}

/// Runs between `fork` and `exec`, so it makes only async-signal-safe calls. Returns on failure.
void prepare_and_exec(const char* path, char* const* arguments, char* const* variables,
                      const StandardStreams& streams, pid_t parent) {
  // A signal that arrives before `exec` must not run the parent's handlers. Those that the caller
  // ignores stay ignored, as `nohup` expects.
  for (int number = 1; number < NSIG; ++number) {
    struct sigaction action = {};
    if (::sigaction(number, nullptr, &action) == 0 && action.sa_handler != SIG_IGN) {
      std::signal(number, SIG_DFL);
    }
  }
  sigset_t none;
  ::sigemptyset(&none);
  ::sigprocmask(SIG_SETMASK, &none, nullptr);

  // The parent may have died before the request took effect.
  if (::prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && ::getppid() == parent &&
      ::dup2(streams.in, STDIN_FILENO) >= 0 && ::dup2(streams.out, STDOUT_FILENO) >= 0 &&
      ::dup2(streams.err, STDERR_FILENO) >= 0) {
    ::execve(path, arguments, variables);
  }
}

std::string explain(int exec_error) {
  switch (exec_error) {
    case ENOENT:
      return "its interpreter does not exist";
    case ENOEXEC:
      return "it is neither a program for this machine nor a script that starts with #!";
    default:
      return std::system_category().message(exec_error);
  }
}

}  // namespace

Environment current_environment() {
  Environment variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view pair = *entry;
    if (const auto equals = pair.find('='); equals != std::string_view::npos) {
      variables.emplace(pair.substr(0, equals), pair.substr(equals + 1));
    }
  }
  return variables;
}

Pipe make_pipe() {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) {
    throw_system_error("create a pipe");
  }
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

pid_t spawn(const Program& program, const Environment& environment,
            const StandardStreams& streams) {
  std::vector<std::string> pairs;
  for (const auto& [name, value] : environment) {
    pairs.push_back(name + '=' + value);
  }
  const std::vector<char*> variables = null_terminated(pairs);
  const std::vector<char*> arguments = null_terminated(program.arguments);
  const pid_t parent = ::getpid();
  // Carries `errno` from the child, or closes when `exec` succeeds.
  Pipe report = make_pipe();

  sigset_t all;
  sigset_t previous;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &previous);
  const pid_t pid = ::fork();
  if (pid == 0) {
    prepare_and_exec(program.path.c_str(), arguments.data(), variables.data(), streams, parent);
    const int error = errno;
    std::ignore = ::write(report.write.get(), &error, sizeof error);
    ::_exit(ProgramError::kNotExecutable);
  }
  ::pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  if (pid < 0) {
    throw_system_error("start a process");
  }

  report.write = Descriptor();
  int error = 0;
  if (TEMP_FAILURE_RETRY(::read(report.read.get(), &error, sizeof error)) > 0) {
    ::waitpid(pid, nullptr, 0);
    throw ProgramError(ProgramError::kNotExecutable,
                       text("Could not run '", program.path, "': ", explain(error), "."));
  }
  return pid;
}

}  // namespace isograd::cli
