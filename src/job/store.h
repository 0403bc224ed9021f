#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "base/deadline.h"
#include "base/network.h"

namespace isograd {

using StorePtr = c10::intrusive_ptr<c10d::Store>;

/// A TCP store that this process serves for as long as `store` lives.
struct ServedStore {
  StorePtr store;
  std::uint16_t port = 0;
};

/// The file descriptors that a served store needs, beside one for each client.
inline constexpr int kStoreDescriptors = 12;

/// Serves a store on the numeric `address` alone. Port 0 picks a free one.
ServedStore serve_store(const std::string& address, std::uint16_t port, Milliseconds timeout);
/// The same on a `listener` that `listen_on` has returned for `address`.
ServedStore serve_store(const std::string& address, Listener listener, Milliseconds timeout);

/// Connects to a store at any address of `host`, and waits for it to come up until `deadline`.
StorePtr connect_store(const std::string& host, std::uint16_t port, const Deadline& deadline);

/// The name or address by which this process has reached a TCP store.
std::optional<std::string> host_of(StorePtr store);

/// Runs `call`, which uses the store `name`. LibTorch waits for ever if a store's process is
/// frozen, so `call` runs on a thread that is abandoned at `deadline` or on Ctrl-C. It must
/// therefore own all that it uses.
void call_store(const std::string& name, const Deadline& deadline, std::function<void()> call);

/// Opens the store in the file `path`, and refuses a file that holds anything else. The file stays
/// when the store is destroyed.
StorePtr open_file_store(const std::string& path, Milliseconds timeout);

/// A store with calls that keep a deadline.
class BoundedStore {
 public:
  BoundedStore(StorePtr store, std::string name, const Deadline& deadline)
      : store_(std::move(store)), name_(std::move(name)), deadline_(deadline) {}

  [[nodiscard]] std::string host() const { return host_of(store_).value_or(kLoopback); }
  [[nodiscard]] bool has(const std::string& key) const {
    return ask([=](c10d::Store& store) { return store.check({key}); });
  }
  [[nodiscard]] std::string get(const std::string& key) const {
    return ask([=](c10d::Store& store) { return store.get_to_str(key); });
  }
  /// Sets the key if it has the value `expected`, or is absent and `expected` is empty. Returns the
  /// value that it has afterwards.
  std::string compare_set(const std::string& key, const std::string& expected,
                          const std::string& value) const {
    return ask([=](c10d::Store& store) { return store.compareSet(key, expected, value); });
  }
  void add(const std::string& key, std::int64_t amount) const {
    ask([=](c10d::Store& store) { return store.add(key, amount); });
  }
  void remove(const std::string& key) const {
    ask([=](c10d::Store& store) { return store.deleteKey(key); });
  }

 private:
  template <typename Call>
  std::invoke_result_t<Call, c10d::Store&> ask(const Call& call) const {
    const auto answer = std::make_shared<std::invoke_result_t<Call, c10d::Store&>>();
    call_store(name_, deadline_, [=, store = store_] { *answer = call(*store); });
    return *answer;
  }

  StorePtr store_;
  std::string name_;
  Deadline deadline_;
};

}  // namespace isograd
