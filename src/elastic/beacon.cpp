#include "elastic/beacon.h"

#include <isograd/error.h>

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

Lookup look_for_notice(const Placement& placement) {
  const int earlier = interruptions();
  try {
    const StorePtr store = find_store(placement);
    return {store && bounded(store).has(kNoticeKey) ? bounded(store).get(kNoticeKey) : ""};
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
  if (const auto* tcp = std::get_if<TcpRendezvous>(&placement_.rendezvous);
      tcp != nullptr && !tcp->served_by_launcher) {
    serving_address_ = serving_address(tcp->host, Deadline(kStoreLimit));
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
  if (const RendezvousPoint point = rendezvous_point(placement_); was_first_ && point.clean_up) {
    point.clean_up();
  }
}

void Beacon::publish(Post post) {
  {
    const std::scoped_lock lock(mutex_);
    was_first_ = post.is_first;
    post_ = std::move(post);
  }
  changed_.notify_all();
}

void Beacon::pause() {
  const std::scoped_lock lock(mutex_);
  post_.reset();
}

void Beacon::run() {
  std::unique_lock lock(mutex_);
  while (!is_closing_) {
    if (const std::optional<Post> post = post_) {
      lock.unlock();
      try {
        refresh(*post);
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next turn tries again.
      }
      lock.lock();
    }
    changed_.wait_for(lock, kTakeOverPeriod, [&] { return is_closing_; });
  }
}

void Beacon::refresh(const Post& post) {
  if (serving_address_.empty()) {
    if (post.is_first && published_ != post.notice) {
      write_notice(rendezvous_point(placement_).open(Deadline(kStoreLimit)), post.notice);
      published_ = post.notice;
    }
    return;
  }
  const std::uint16_t port = std::get<TcpRendezvous>(placement_.rendezvous).port;
  try {
    served_ = served_ ? served_ : serve_store(serving_address_, port, kStoreLimit).store;
  } catch (const Error&) {
    // If that is no rank of this job, it is a new process that takes itself for rank 0.
    if (post.is_first_on_host && check_at_.passed()) {
      check_at_ = Deadline(kCheckPeriod);
      const std::string host = serving_address_ == kAllAddresses ? kLoopback : serving_address_;
      if (const StorePtr store = connect_if_listening(host, port);
          store && !bounded(store).has(kNoticeKey)) {
        write_notice(store, post.notice);
      }
    }
    return;
  }
  if (published_ != post.notice) {
    write_notice(served_, post.notice);
    published_ = post.notice;
  }
}

}  // namespace isograd::elastic
