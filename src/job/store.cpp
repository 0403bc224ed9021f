#include "job/store.h"

#include <c10/util/ScopeExit.h>
#include <isograd/error.h>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <filesystem>
#include <future>
#include <thread>

#include "base/interrupt.h"
#include "base/network.h"
#include "base/quiet_pipes.h"
#include "base/text.h"
#include "base/threads.h"
#include "job/store_file.h"

namespace isograd {
namespace {

constexpr Milliseconds kLongestDial{10000};
constexpr Milliseconds kLongestPause{100};
/// A name is looked up again this often, because a host that is replaced gets another address.
constexpr Milliseconds kLookUpPeriod{2000};
/// A call to a store gets at least this long, even after its deadline.
constexpr Milliseconds kTimeToAnswer{2000};

/// The first address of `host` at which something listens. LibTorch's own waiting backs off for
/// seconds, takes twice its limit and prints stack traces.
std::string await_listener(const std::string& host, std::uint16_t port, const Deadline& deadline) {
  while (!deadline.passed()) {
    const std::vector<std::string> addresses = resolve(host, deadline);
    const Deadline expiry(std::min(kLookUpPeriod, deadline.remaining()));
    for (Milliseconds pause(2); !expiry.passed(); pause = std::min(2 * pause, kLongestPause)) {
      const Milliseconds dial =
          std::min(deadline.remaining(), kLongestDial) / std::ssize(addresses);
      for (const std::string& address : addresses) {
        if (is_listening(address, port, std::max(dial, kLongestPause))) {
          return address;
        }
      }
      check_interrupt();
      std::this_thread::sleep_for(pause);
    }
  }
  throw TimeoutError(
      text("After ", deadline.seconds(), " s, nothing listened at ", host, " port ", port,
           ". Check that rank 0 runs and that this address is open, or raise ISOGRAD_TIMEOUT."));
}

}  // namespace

ServedStore serve_store(const std::string& address, std::uint16_t port, Milliseconds timeout) {
  return serve_store(address, listen_on(address, port), timeout);
}

ServedStore serve_store(const std::string& address, Listener listener, Milliseconds timeout) {
  const QuietPipes quiet;
  c10d::TCPStoreOptions options;
  options.port = listener.port;
  options.isServer = true;
  options.waitWorkers = false;
  options.timeout = timeout;
  options.masterListenFd = listener.socket.release();
  const std::string host = address == kAllAddresses || address == "0.0.0.0" ? kLoopback : address;
  return {c10::make_intrusive<c10d::TCPStore>(host, options), listener.port};
}

void call_store(const std::string& name, const Deadline& deadline, std::function<void()> call) {
  std::packaged_task<void()> task(std::move(call));
  std::future<void> result = task.get_future();
  std::thread thread = start_thread(std::move(task));
  auto abandon = c10::make_scope_exit([&] { thread.detach(); });
  const Deadline limit(std::max(deadline.remaining(), kTimeToAnswer));
  while (result.wait_for(kLongestPause) != std::future_status::ready) {
    if (limit.passed()) {
      throw TimeoutError(text("After ", deadline.seconds(), " s, the store at ", name,
                              " had not answered. Check whether the process that serves it, which "
                              "is rank 0 or the launcher, is frozen."));
    }
    check_interrupt();
  }
  abandon.release();
  thread.join();
  result.get();
}

StorePtr connect_store(const std::string& host, std::uint16_t port, const Deadline& deadline) {
  const std::string address = await_listener(host, port, deadline);
  c10d::TCPStoreOptions options;
  options.port = port;
  options.waitWorkers = false;
  options.timeout = deadline.remaining();
  try {
    const auto store = std::make_shared<StorePtr>();
    call_store(text(host, " port ", port), deadline,
               [=] { *store = c10::make_intrusive<c10d::TCPStore>(address, options); });
    return *store;
  } catch (const c10::Error& error) {
    throw TimeoutError(text("Could not reach the job's store at ", host, " port ", port, ": ",
                            error.what_without_backtrace()));
  }
}

std::optional<std::string> host_of(StorePtr store) {
  if (auto* prefixed = dynamic_cast<c10d::PrefixStore*>(store.get())) {
    store = prefixed->getUnderlyingNonPrefixStore();
  }
  const auto* tcp = dynamic_cast<const c10d::TCPStore*>(store.get());
  return tcp == nullptr ? std::nullopt : std::optional(tcp->getHost());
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
