#include "cli/signals.h"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <tuple>

#include "base/stop_request.h"
#include "base/text.h"

namespace isograd::cli {
namespace {

// A signalfd would need the signals blocked in every thread, and some BLAS libraries start theirs
// before `main`.
std::atomic<int> queue_input = -1;

void enqueue(int number, siginfo_t* info, void* /*context*/) {
  const int saved = errno;
  const Signal signal{
      .number = number,
      .sender = info->si_pid,
      .from_keyboard = info->si_code == SI_KERNEL && (number == SIGINT || number == SIGQUIT)};
  std::ignore = ::write(queue_input, &signal, sizeof signal);
  errno = saved;
}

}  // namespace

bool is_stop_signal(int number) {
  return number == SIGINT || number == SIGTERM || number == SIGHUP || number == SIGQUIT;
}

bool is_user_signal(int number) {
  return number == SIGUSR1 || number == SIGUSR2;
}

bool has_handler_for(pid_t process, int number) {
  std::ifstream status(text("/proc/", process, "/status"));
  for (std::string line; std::getline(status, line);) {
    if (constexpr std::string_view kField = "SigCgt:"; line.starts_with(kField)) {
      return ((std::stoull(line.substr(kField.size()), nullptr, 16) >> (number - 1)) & 1U) != 0;
    }
  }
  return false;
}

bool uses_should_stop(pid_t process) {
  const std::string mark = text("/memfd:", kStopHandlerMark);
  std::error_code error;
  for (std::filesystem::directory_iterator entry(text("/proc/", process, "/fd"), error);
       !error && entry != end(entry); entry.increment(error)) {
    if (std::error_code closed; read_symlink(entry->path(), closed).native().starts_with(mark)) {
      return true;
    }
  }
  return false;
}

std::string signal_name(int number) {
#if __GLIBC_PREREQ(2, 32)
  if (const char* name = ::sigabbrev_np(number)) {
    return text("SIG", name);
  }
#endif
  return text("signal ", number);
}

SignalQueue::SignalQueue() : pipe_(make_pipe()) {
  ::fcntl(pipe_.read.get(), F_SETFL, O_NONBLOCK);
  ::fcntl(pipe_.write.get(), F_SETFL, O_NONBLOCK);
  queue_input = pipe_.write.get();

  struct sigaction action = {};
  action.sa_sigaction = enqueue;
  action.sa_flags = SA_SIGINFO | SA_RESTART | SA_NOCLDSTOP;
  ::sigfillset(&action.sa_mask);
  sigset_t caught;
  ::sigemptyset(&caught);
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, kOrphanedSignal,
                           SIGCHLD, SIGWINCH, SIGPIPE}) {
    struct sigaction& previous = previous_[number];
    ::sigaction(number, nullptr, &previous);
    if (!(is_stop_signal(number) || is_user_signal(number)) || previous.sa_handler != SIG_IGN) {
      ::sigaction(number, &action, nullptr);
      ::sigaddset(&caught, number);
    }
  }
  ::pthread_sigmask(SIG_UNBLOCK, &caught, nullptr);
}

SignalQueue::~SignalQueue() {
  for (const auto& [number, action] : previous_) {
    ::sigaction(number, &action, nullptr);
  }
  queue_input = -1;
}

std::optional<Signal> SignalQueue::pop() const {
  Signal signal;
  if (::read(descriptor(), &signal, sizeof signal) <= 0) {
    return std::nullopt;
  }
  return signal;
}

}  // namespace isograd::cli
