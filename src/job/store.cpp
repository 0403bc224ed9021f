#include "job/store.h"

#include <fcntl.h>
#include <isograd/error.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <thread>

#include "base/interrupt.h"
#include "base/network.h"
#include "base/quiet_pipes.h"
#include "base/text.h"

namespace isograd {
namespace {

/// Every file store starts with the length and the name of its reference count.
constexpr std::string_view kFirstKey("\x09\0\0\0refcount/", 13);
constexpr off_t kLargestFile = 64 << 20;
constexpr Milliseconds kLongestDial{10000};
constexpr Milliseconds kLongestPause{100};

/// How many bytes of a file store's `contents` are whole records. A record is a key and a value,
/// each after its length.
std::size_t whole_records(std::string_view contents) {
  std::size_t whole = 0;
  std::size_t end = 0;
  for (int field = 1; end + sizeof(std::uint32_t) <= contents.size(); ++field) {
    std::uint32_t length = 0;
    std::memcpy(&length, contents.data() + end, sizeof length);
    end += sizeof length + length;
    if (field % 2 == 0 && end <= contents.size()) {
      whole = end;
    }
  }
  return whole;
}

/// Whether `path` is missing, empty or a file store. Cuts off a record that a killed writer left
/// unfinished, on which LibTorch's reader would spin for ever.
bool prepare_file(const std::string& path) {
  const Descriptor file(::open(path.c_str(), O_RDWR | O_CLOEXEC | O_NONBLOCK));
  if (!file) {
    return errno == ENOENT;
  }
  // Writers hold this lock too.
  while (::flock(file.get(), LOCK_EX) != 0 && errno == EINTR) {
  }
  struct stat status{};
  if (::fstat(file.get(), &status) != 0 || !S_ISREG(status.st_mode) ||
      status.st_size > kLargestFile) {
    return false;
  }
  std::string contents(status.st_size, '\0');
  if (::read(file.get(), contents.data(), contents.size()) != status.st_size ||
      !(contents.empty() || contents.starts_with(kFirstKey))) {
    return false;
  }
  const auto whole = static_cast<off_t>(whole_records(contents));
  return whole == status.st_size || ::ftruncate(file.get(), whole) == 0;
}

}  // namespace

ServedStore serve_store(const std::string& address, std::uint16_t port, Milliseconds timeout) {
  const QuietPipes quiet;
  Listener listener = listen_on(address, port);
  c10d::TCPStoreOptions options;
  options.port = listener.port;
  options.isServer = true;
  options.waitWorkers = false;
  options.timeout = timeout;
  options.masterListenFd = listener.socket.release();
  const std::string host = address == "0.0.0.0" ? kLoopback : address;
  return {c10::make_intrusive<c10d::TCPStore>(host, options), listener.port};
}

StorePtr connect_store(const std::string& host, std::uint16_t port, const Deadline& deadline) {
  // LibTorch's own waiting backs off for seconds, takes twice its limit and prints stack traces.
  for (Milliseconds pause(2);
       !is_listening(host, port, std::min(deadline.remaining(), kLongestDial));
       pause = std::min(2 * pause, kLongestPause)) {
    if (deadline.passed()) {
      throw TimeoutError(text(
          "After ", deadline.seconds(), " s, nothing listened at ", host, " port ", port,
          ". Check that rank 0 runs and that this address is open, or raise ISOGRAD_TIMEOUT."));
    }
    check_interrupt();
    std::this_thread::sleep_for(pause);
  }
  c10d::TCPStoreOptions options;
  options.port = port;
  options.waitWorkers = false;
  options.timeout = deadline.remaining();
  try {
    return c10::make_intrusive<c10d::TCPStore>(host, options);
  } catch (const c10::Error& error) {
    throw TimeoutError(text("Could not reach the job's store at ", host, " port ", port, ": ",
                            error.what_without_backtrace()));
  }
}

StorePtr open_file_store(const std::string& path, Milliseconds timeout) {
  const std::filesystem::path file(path);
  std::error_code ignored;
  if (!std::filesystem::is_directory(file.parent_path(), ignored)) {
    throw UsageError(text("The folder of the rendezvous file ", path, " does not exist."));
  }
  if (!prepare_file(path)) {
    throw UsageError(
        text(path, " is not a rendezvous file that this user can write to. Choose another path."));
  }
  try {
    auto store = c10::make_intrusive<c10d::FileStore>(path, /*numWorkers=*/-1);
    store->setTimeout(timeout);
    return store;
  } catch (const c10::Error& error) {
    throw UsageError(
        text("Could not use the rendezvous file ", path, ": ", error.what_without_backtrace()));
  }
}

}  // namespace isograd
