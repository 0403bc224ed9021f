#include "job/store.h"

#include <isograd/error.h>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <filesystem>
#include <fstream>

#include "base/network.h"
#include "base/text.h"

namespace isograd {
namespace {

/// The first record of every file store is its reference count.
bool holds_something_else(const std::string& path) {
  std::string start(32, '\0');
  const auto length = std::ifstream(path, std::ios::binary).readsome(start.data(), 32);
  // A shorter run of the record's length and key may be a write in progress.
  const std::string expected = std::string("\x09\0\0\0", 4) + "refcount/";
  const auto compared = std::min(static_cast<std::size_t>(length), expected.size());
  return start.compare(0, compared, expected, 0, compared) != 0;
}

}  // namespace

ServedStore serve_store(const std::string& address, std::uint16_t port, Milliseconds timeout) {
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
  if (std::filesystem::exists(file, ignored) &&
      (!std::filesystem::is_regular_file(file, ignored) || holds_something_else(path))) {
    throw UsageError(text(path, " exists and is not a rendezvous file. Choose another path."));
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
