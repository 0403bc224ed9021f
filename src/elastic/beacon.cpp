#include "elastic/beacon.h"

#include <isograd/error.h>
#include <sys/socket.h>
#include <unistd.h>

#include <filesystem>

#include "base/interrupt.h"
#include "base/threads.h"
#include "job/rendezvous.h"

namespace isograd::elastic {
namespace {

constexpr const char* kNoticeKey = "isograd/elastic/notice";
constexpr const char* kStoreName = "the job's address";
constexpr Milliseconds kStoreLimit{2000};
constexpr Milliseconds kTakeOverPeriod{50};
constexpr Milliseconds kClosingLimit{100};
constexpr Milliseconds kCheckPeriod{1000};

/// Null if nothing listens there.
StorePtr connect_if_listening(const std::string& host, std::uint16_t port) {
  for (const std::string& address : resolve(host, Deadline(Milliseconds::zero()))) {
    if (is_listening(address, port, kStoreLimit)) {
      return connect_store(address, port, Deadline(kStoreLimit));
    }
  }
  return {};
}

/// Null if there is none yet.
StorePtr find_store(const Placement& placement) {
  if (const auto* tcp = std::get_if<TcpRendezvous>(&placement.rendezvous)) {
    return connect_if_listening(tcp->host, tcp->port);
  }
  const auto* file = std::get_if<FileRendezvous>(&placement.rendezvous);
  std::error_code ignored;
  return file != nullptr && std::filesystem::exists(file->path, ignored)
             ? open_file_store(file->path, kStoreLimit)
             : StorePtr();
}

BoundedStore bounded(StorePtr store) {
  return {std::move(store), kStoreName, Deadline(kStoreLimit)};
}

void write_notice(StorePtr store, const std::string& notice) {
  const BoundedStore within_limit = bounded(std::move(store));
  if (const std::string old = within_limit.compare_set(kNoticeKey, "", notice); old != notice) {
    within_limit.compare_set(kNoticeKey, old, notice);
  }
}

}  // namespace

const TcpRendezvous* served_by_ranks(const Placement& placement) {
  const auto* tcp = std::get_if<TcpRendezvous>(&placement.rendezvous);
  return tcp != nullptr && !tcp->served_by_launcher ? tcp : nullptr;
}

std::string notice_in(const BoundedStore& store) {
  return store.has(kNoticeKey) ? store.get(kNoticeKey) : "";
}

Lookup look_for_notice(const Placement& placement) {
  const int earlier = interruptions();
  try {
    const StorePtr store = find_store(placement);
    return {store ? notice_in(bounded(store)) : ""};
  } catch (const UsageError&) {
    return {};  // The name or the file is wrong, which the rendezvous reports.
  } catch (const std::exception&) {
    if (interruptions() != earlier) {
      throw;
    }
    return {.is_unsure = true};
  }
}

bool tell_launcher(const Placement& placement, LaunchEvent event,
                   const std::vector<std::string>& launch_ids) {
  const auto* tcp = std::get_if<TcpRendezvous>(&placement.rendezvous);
  if (tcp == nullptr || !tcp->served_by_launcher) {
    return true;
  }
  const int earlier = interruptions();
  try {
    const BoundedStore store = bounded(connect_store(tcp->host, tcp->port, Deadline(kStoreLimit)));
    for (const std::string& id : launch_ids) {
      store.add(key_of(event, id), 1);
    }
    store.add(kLaunchEventsKey, 1);
    return true;
  } catch (const std::exception&) {
    if (interruptions() != earlier) {
      throw;
    }
    return false;
  }
}

Beacon::Beacon(Placement placement) : placement_(std::move(placement)) {
  if (const TcpRendezvous* tcp = served_by_ranks(placement_)) {
    serving_address_ = serving_address(tcp->host, Deadline(kStoreLimit));
    claim_.emplace(tcp->port);
  }
  if (!std::holds_alternative<std::monostate>(placement_.rendezvous)) {
    thread_ = start_thread([this] { run(); });
  }
}

Beacon::~Beacon() {
  {
    const std::scoped_lock lock(mutex_);
    is_closing_ = true;
  }
  changed_.notify_all();
  if (thread_.joinable()) {
    thread_.join();
  }
}

void Beacon::publish(Post post) {
  const std::scoped_lock lock(mutex_);
  post_ = std::move(post);
}

void Beacon::withdraw(std::size_t departures) {
  std::unique_lock lock(mutex_);
  departures_ = departures;
  changed_.notify_all();
  // A store that closes its socket itself prints no warnings.
  if (!changed_.wait_for(lock, kClosingLimit, [&] { return !listener_; })) {
    ::shutdown(listener_->get(), SHUT_RDWR);
  }
}

void Beacon::resume(std::size_t departures) {
  const std::scoped_lock lock(mutex_);
  outlived_ = departures;
}

void Beacon::run() {
  std::unique_lock lock(mutex_);
  for (std::size_t departures = 0; !is_closing_ || listener_;) {
    // `withdraw` may have shut the socket down, even if the job has gone on since.
    const bool must_close = std::exchange(departures, departures_) != departures_ || is_closing_;
    const std::optional<Post> post = is_resting() ? std::nullopt : post_;
    lock.unlock();
    try {
      if (must_close) {
        close_store();
      }
      if (post && !(claim_ && serve(post->notice))) {
        post_elsewhere(*post);
      }
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next turn tries again.
    }
    lock.lock();
    changed_.wait_for(lock, kTakeOverPeriod,
                      [&] { return is_closing_ || departures_ != departures; });
  }
}

bool Beacon::serve(const std::string& notice) {
  if (!served_ && claim_->try_take_turn()) {
    try {
      open_store();
    } catch (const std::exception&) {
      close_store();
      return false;
    }
  }
  if (served_ && published_ != notice) {
    write_notice(served_, notice);
    published_ = notice;
  }
  return true;
}

void Beacon::open_store() {
  std::unique_lock lock(mutex_);
  if (is_resting()) {
    return;
  }
  Listener listener = listen_on(serving_address_, served_by_ranks(placement_)->port);
  hidden_.emplace(listener.socket.get());
  listener_.emplace(::dup(listener.socket.get()));
  lock.unlock();
  published_.clear();
  served_ = serve_store(serving_address_, std::move(listener), kStoreLimit).store;
}

void Beacon::close_store() {
  hidden_.reset();
  served_.reset();
  if (const std::scoped_lock lock(mutex_); listener_) {
    ::shutdown(listener_->get(), SHUT_RDWR);
    listener_.reset();
  }
  changed_.notify_all();
  if (claim_) {
    claim_->end_turn();
  }
}

void Beacon::post_elsewhere(const Post& post) {
  const TcpRendezvous* tcp = served_by_ranks(placement_);
  if (tcp == nullptr) {
    if (post.is_first && published_ != post.notice) {
      write_notice(rendezvous_point(placement_).open(Deadline(kStoreLimit)), post.notice);
      published_ = post.notice;
    }
    return;
  }
  // A new process that takes itself for rank 0 may have got the port.
  if (post.is_first_on_host && check_at_.passed()) {
    check_at_ = Deadline(kCheckPeriod);
    const std::string host = serving_address_ == kAllAddresses ? kLoopback : serving_address_;
    if (const StorePtr store = connect_if_listening(host, tcp->port);
        store && !bounded(store).has(kNoticeKey)) {
      write_notice(store, post.notice);
    }
  }
}

}  // namespace isograd::elastic
