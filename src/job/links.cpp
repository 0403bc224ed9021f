#include "job/links.h"

#include <arpa/inet.h>

#include <asio/executor_work_guard.hpp>
#include <asio/io_context.hpp>
#include <asio/ip/tcp.hpp>
#include <asio/post.hpp>
#include <asio/read.hpp>
#include <asio/steady_timer.hpp>
#include <asio/write.hpp>

#include <atomic>
#include <deque>
#include <future>
#include <map>
#include <optional>
#include <thread>
#include <tuple>
#include <vector>

#include "base/network.h"
#include "base/process.h"
#include "base/threads.h"

namespace isograd {
namespace {

using asio::ip::tcp;

constexpr std::uint32_t kUntrustedMessageLimit = 1U << 10;
constexpr std::uint32_t kMessageLimit = 64U << 20;
constexpr std::chrono::seconds kUntrustedLifetime{20};

struct Link {
  Link(LinkId id, tcp::socket socket) : id(id), socket(std::move(socket)) {}

  LinkId id;
  tcp::socket socket;
  std::optional<HiddenFromChildren> hidden;
  bool connected = false;
  bool trusted = false;
  std::uint32_t length = 0;
  std::string incoming;
  /// Frames: a big-endian length and the message. The first is being written if `connected`.
  std::deque<std::string> outgoing;
};

using LinkPtr = std::shared_ptr<Link>;

}  // namespace

// NOLINTBEGIN(misc-no-recursion): each completion handler starts the next operation.
class Links::Impl {
 public:
  Impl(const std::string& address, Handlers handlers) : handlers_(std::move(handlers)) {
    Listener listener = listen_on(address, 0);
    port_ = listener.port;
    hidden_.emplace(listener.socket.get());
    acceptor_.assign(asio::ip::make_address(address).is_v4() ? tcp::v4() : tcp::v6(),
                     listener.socket.release());
    accept();
    thread_ = start_thread([this] { context_.run(); });
  }

  [[nodiscard]] std::uint16_t port() const { return port_; }
  [[nodiscard]] std::uint64_t traffic() const { return traffic_; }

  void stop() {
    if (thread_.joinable()) {
      context_.stop();
      thread_.join();
    }
  }

  void post(std::function<void()> action, Milliseconds delay) {
    if (delay == Milliseconds::zero()) {
      asio::post(context_, std::move(action));
      return;
    }
    auto timer = std::make_shared<asio::steady_timer>(context_, delay);
    timer->async_wait([timer, action = std::move(action)](std::error_code) { action(); });
  }

  void when_flushed(const std::shared_ptr<std::promise<void>>& promise) {
    flushes_.push_back(promise);
    settle_flushes();
  }

  LinkId dial(const std::string& address, std::uint16_t port) {
    const LinkPtr link = add(tcp::socket(context_));
    link->trusted = true;
    std::error_code ignored;
    link->socket.async_connect({asio::ip::make_address(address, ignored), port},
                               [this, link](std::error_code error) {
                                 if (usable(link, error)) {
                                   start(link);
                                 }
                               });
    return link->id;
  }

  void send(LinkId id, const std::string& message) {
    const LinkPtr link = find(id);
    if (!link) {
      return;
    }
    traffic_ += message.size();
    const std::uint32_t length = htonl(static_cast<std::uint32_t>(message.size()));
    link->outgoing.push_back(std::string(reinterpret_cast<const char*>(&length), sizeof length) +
                             message);
    if (link->connected && link->outgoing.size() == 1) {
      write(link);
    }
  }

  void trust(LinkId id) {
    if (const LinkPtr link = find(id)) {
      link->trusted = true;
    }
  }

  void close(LinkId id) {
    if (const LinkPtr link = find(id)) {
      std::error_code ignored;
      link->hidden.reset();
      std::ignore = link->socket.close(ignored);
      links_.erase(id);
      settle_flushes();
    }
  }

 private:
  LinkPtr find(LinkId id) {
    const auto found = links_.find(id);
    return found == links_.end() ? nullptr : found->second;
  }

  LinkPtr add(tcp::socket socket) {
    auto link = std::make_shared<Link>(++last_id_, std::move(socket));
    links_.emplace(link->id, link);
    return link;
  }

  /// Whether the link is still open after an operation that ended with `error`.
  bool usable(const LinkPtr& link, std::error_code error) {
    const bool open = links_.contains(link->id);
    if (open && error) {
      close(link->id);
      if (error == asio::error::connection_refused && handlers_.refused) {
        handlers_.refused(link->id);
      }
      handlers_.lost(link->id);
    }
    return open && !error;
  }

  void accept() {
    acceptor_.async_accept([this](std::error_code error, tcp::socket socket) {
      if (error) {
        // The process may be out of descriptors for a moment.
        post([this] { accept(); }, Milliseconds(50));
        return;
      }
      const LinkPtr link = add(std::move(socket));
      start(link);
      post(
          [this, id = link->id] {
            if (const LinkPtr stranger = find(id); stranger && !stranger->trusted) {
              close(id);
            }
          },
          kUntrustedLifetime);
      accept();
    });
  }

  void start(const LinkPtr& link) {
    std::error_code ignored;
    std::ignore = link->socket.set_option(tcp::no_delay(true), ignored);
    link->hidden.emplace(link->socket.native_handle());
    link->connected = true;
    read_length(link);
    if (!link->outgoing.empty()) {
      write(link);
    }
  }

  void read_length(const LinkPtr& link) {
    asio::async_read(link->socket, asio::buffer(&link->length, sizeof link->length),
                     [this, link](std::error_code error, std::size_t) {
                       const std::uint32_t length = ntohl(link->length);
                       if (length > (link->trusted ? kMessageLimit : kUntrustedMessageLimit)) {
                         error = asio::error::message_size;
                       }
                       if (usable(link, error)) {
                         link->incoming.resize(length);
                         read_message(link);
                       }
                     });
  }

  void read_message(const LinkPtr& link) {
    asio::async_read(link->socket, asio::buffer(link->incoming),
                     [this, link](std::error_code error, std::size_t) {
                       if (usable(link, error)) {
                         traffic_ += link->incoming.size();
                         handlers_.message(link->id, link->incoming);
                         read_length(link);
                       }
                     });
  }

  void write(const LinkPtr& link) {
    asio::async_write(link->socket, asio::buffer(link->outgoing.front()),
                      [this, link](std::error_code error, std::size_t) {
                        // The reader reports a broken link, after the peer's last messages.
                        if (error) {
                          link->outgoing.clear();
                        } else {
                          link->outgoing.pop_front();
                        }
                        if (link->outgoing.empty()) {
                          settle_flushes();
                        } else {
                          write(link);
                        }
                      });
  }

  void settle_flushes() {
    if (flushes_.empty()) {
      return;
    }
    for (const auto& [id, link] : links_) {
      if (!link->outgoing.empty()) {
        return;
      }
    }
    for (const auto& promise : std::exchange(flushes_, {})) {
      promise->set_value();
    }
  }

  Handlers handlers_;
  asio::io_context context_{1};
  tcp::acceptor acceptor_{context_};
  std::optional<HiddenFromChildren> hidden_;
  std::uint16_t port_ = 0;
  std::map<LinkId, LinkPtr> links_;
  LinkId last_id_ = 0;
  std::atomic<std::uint64_t> traffic_{0};
  std::vector<std::shared_ptr<std::promise<void>>> flushes_;
  std::thread thread_;
};
// NOLINTEND(misc-no-recursion)

Links::Links(const std::string& address, Handlers handlers)
    : impl_(std::make_unique<Impl>(address, std::move(handlers))) {}

Links::~Links() {
  stop();
}

std::uint16_t Links::port() const {
  return impl_->port();
}

std::uint64_t Links::traffic() const {
  return impl_->traffic();
}

void Links::post(std::function<void()> action, Milliseconds delay) {
  impl_->post(std::move(action), delay);
}

void Links::flush(Milliseconds limit) {
  auto promise = std::make_shared<std::promise<void>>();
  const std::future<void> flushed = promise->get_future();
  post([this, promise] { impl_->when_flushed(promise); });
  flushed.wait_for(limit);
}

void Links::stop() {
  impl_->stop();
}

LinkId Links::dial(const std::string& address, std::uint16_t port) {
  return impl_->dial(address, port);
}

void Links::send(LinkId id, const std::string& message) {
  impl_->send(id, message);
}

void Links::trust(LinkId id) {
  impl_->trust(id);
}

void Links::close(LinkId id) {
  impl_->close(id);
}

}  // namespace isograd
