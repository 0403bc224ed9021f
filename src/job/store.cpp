#include "job/store.h"

#include <isograd/error.h>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <filesystem>
#include <thread>

#include "base/interrupt.h"
#include "base/network.h"
#include "base/quiet_pipes.h"
#include "base/text.h"
#include "job/store_file.h"

namespace isograd {
namespace {

constexpr Milliseconds kLongestDial{10000};
constexpr Milliseconds kLongestPause{100};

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
  if (!prepare_store_file(path)) {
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
