#include "rpc/connection_manager.h"

#include <isograd/error.h>

#include <asio/basic_socket_acceptor.hpp>
#include <asio/generic/stream_protocol.hpp>
#include <asio/io_context.hpp>
#include <asio/ip/tcp.hpp>
#include <asio/local/stream_protocol.hpp>
#include <asio/post.hpp>
#include <asio/read.hpp>
#include <asio/steady_timer.hpp>
#include <asio/write.hpp>

#include <list>
#include <map>
#include <thread>

#include "base/network.h"
#include "base/process.h"
#include "base/text.h"
#include "base/threads.h"
#include "base/unix_socket.h"
#include "job/job.h"
#include "rpc/frame_receiver.h"
#include "rpc/frame_sender.h"
#include "rpc/handshake.h"

namespace isograd::rpc {
namespace {

using StreamProtocol = asio::generic::stream_protocol;
using Socket = StreamProtocol::socket;

constexpr std::chrono::seconds kHandshakeTimeout{60};
/// How many accepted connections may be in their handshake, beyond one for each worker. A further
/// one closes the oldest.
constexpr std::size_t kSpareHandshakes = 64;
constexpr Extent kRing{.bytes = kSlots * kSlotBytes};

struct Connection {
  Connection(Socket socket, bool is_local) : socket(std::move(socket)), is_local(is_local) {}

  /// Sets up a socket that has just connected. Returns false for a local peer of another user.
  bool prepare() {
    std::error_code ignored;
    std::ignore = socket.set_option(asio::ip::tcp::no_delay(true), ignored);
    hidden.emplace(socket.native_handle());
    return !is_local || peer_is_this_user(socket.native_handle());
  }
  void close() {
    std::error_code ignored;
    hidden.reset();
    std::ignore = socket.close(ignored);
  }

  Socket socket;
  const bool is_local;
  std::optional<HiddenFromChildren> hidden;
  const Deadline handshake_deadline{kHandshakeTimeout};
  Nonce challenge{};
  Hello hello;
  Hmac answer{};
  std::optional<FrameReceiver> receiver;
};

using ConnectionPtr = std::shared_ptr<Connection>;

struct ListeningSocket {
  asio::basic_socket_acceptor<StreamProtocol> acceptor;
  bool is_local = false;
  std::optional<HiddenFromChildren> hidden;
  /// Whether an error, such as a lack of descriptors, has put off accepting until the next tick.
  bool is_paused = false;
};

/// The two connections with one worker. Only the connections' thread may use them, but any thread
/// may use `sender`.
struct PeerConnections {
  FrameSender sender;
  ConnectionPtr outgoing;
  ConnectionPtr incoming;
  bool is_lost = false;
};

StreamProtocol::endpoint unix_endpoint(const WorkerAddress& address) {
  return asio::local::stream_protocol::endpoint('\0' + address.socket_name);
}

StreamProtocol::endpoint tcp_endpoint(const WorkerAddress& address) {
  return asio::ip::tcp::endpoint(asio::ip::make_address(address.ip), address.port);
}

template <typename Object>
asio::mutable_buffer bytes_of(Object& object) {
  return asio::buffer(&object, sizeof object);
}

/// Makes a shared-memory ring and sends the peer its descriptor. If there is no memory for one,
/// tells the peer so and returns an empty mapping.
Mapping offer_ring(int socket) {
  try {
    Heap heap;
    Mapping ring = heap.allocate(kRing.bytes);
    send_descriptor(socket, heap.file());
    return ring;
  } catch (const Error&) {
    send_descriptor(socket, -1);
    return {};
  }
}

}  // namespace

// NOLINTBEGIN(misc-no-recursion): each completion handler starts the next operation.
class ConnectionManager::Impl {
 public:
  explicit Impl(const std::optional<std::string>& ip)
      : address_{host_identity(), "isograd-" + random_token(), ip.value_or(kLoopback)} {
    ListeningSocket& local = listeners_.emplace_back(
        asio::basic_socket_acceptor<StreamProtocol>(context_, unix_endpoint(address_)), true);
    local.hidden.emplace(local.acceptor.native_handle());
    if (ip) {
      Listener listener = listen_on(*ip, 0);
      address_.port = listener.port;
      ListeningSocket& tcp = listeners_.emplace_back(asio::basic_socket_acceptor<StreamProtocol>(
          context_, tcp_endpoint(address_).protocol(), listener.socket.release()));
      tcp.hidden.emplace(tcp.acceptor.native_handle());
    }
  }

  [[nodiscard]] const WorkerAddress& address() const { return address_; }
  FrameSender& sender(int worker) { return peers_[worker].sender; }

  void set_workers(int self, std::vector<WorkerAddress> workers, std::string key) {
    self_ = self;
    workers_ = std::move(workers);
    key_ = std::move(key);
    peers_ = std::vector<PeerConnections>(workers_.size());
  }

  void serve(Callbacks callbacks) {
    callbacks_ = std::move(callbacks);
    for (ListeningSocket& listening : listeners_) {
      accept(listening);
    }
    schedule_tick();
    thread_ = start_thread([this] { context_.run(); });
  }

  void send(int to, const OutgoingFrame& frame) {
    if (sender(to).send(frame)) {
      asio::post(context_, [this, to] { drain(to); });
    }
  }

  void drop_worker(int worker, const std::string& cause) {
    if (peers_[worker].incoming) {
      pending_losses_.try_emplace(worker, Deadline(kNewsDelay), cause);
    } else {
      lose(worker, cause);
    }
  }

  void stop(Milliseconds limit) {
    if (thread_.joinable()) {
      const auto has_backlog = [](const PeerConnections& peer) {
        return peer.sender.backlog_bytes() > 0;
      };
      for (const Deadline end(limit); std::ranges::any_of(peers_, has_backlog) && !end.passed();) {
        std::this_thread::sleep_for(Milliseconds(1));
      }
      context_.stop();
      thread_.join();
    }
    std::ranges::for_each(peers_, disconnect);
    std::ranges::for_each(unauthenticated_, &Connection::close);
    listeners_.clear();
  }

 private:
  static void disconnect(PeerConnections& peer) {
    peer.sender.close();
    for (ConnectionPtr* connection : {&peer.outgoing, &peer.incoming}) {
      if (const ConnectionPtr ended = std::exchange(*connection, nullptr)) {
        ended->close();
      }
    }
  }

  void lose(int worker, const std::string& cause) {
    if (!std::exchange(peers_[worker].is_lost, true)) {
      disconnect(peers_[worker]);
      callbacks_.lost(worker, cause);
    }
  }

  void schedule_tick() {
    timer_.expires_after(kTick);
    timer_.async_wait([this](std::error_code) {
      while (!unauthenticated_.empty() && unauthenticated_.front()->handshake_deadline.passed()) {
        reject(unauthenticated_.front());
      }
      for (ListeningSocket& listening : listeners_) {
        if (std::exchange(listening.is_paused, false)) {
          accept(listening);
        }
      }
      for (const auto& [worker, loss] : pending_losses_) {
        if (loss.first.passed()) {
          lose(worker, loss.second);
        }
      }
      callbacks_.tick();
      schedule_tick();
    });
  }

  // The server's side: accepting, the handshake, and then receiving.

  void reject(const ConnectionPtr& connection) {
    connection->close();
    unauthenticated_.remove(connection);
  }

  /// A completion handler that goes on with `next` unless there was an error.
  template <typename Next>
  auto server_step(const ConnectionPtr& connection, Next next) {
    return [this, connection, next](std::error_code error, auto...) {
      if (error || !connection->socket.is_open()) {
        reject(connection);
      } else {
        (this->*next)(connection);
      }
    };
  }

  void accept(ListeningSocket& listening) {
    listening.acceptor.async_accept([this, &listening](std::error_code error, Socket socket) {
      listening.is_paused = static_cast<bool>(error);
      if (error) {
        return;
      }
      accept(listening);
      const auto connection = std::make_shared<Connection>(std::move(socket), listening.is_local);
      if (!connection->prepare()) {
        return;
      }
      if (unauthenticated_.size() >= peers_.size() + kSpareHandshakes) {
        reject(unauthenticated_.front());
      }
      unauthenticated_.push_back(connection);
      connection->challenge = make_nonce();
      asio::async_write(connection->socket, bytes_of(connection->challenge),
                        server_step(connection, &Impl::read_hello));
    });
  }

  void read_hello(const ConnectionPtr& connection) {
    asio::async_read(connection->socket, bytes_of(connection->hello),
                     server_step(connection, &Impl::answer_hello));
  }

  void answer_hello(const ConnectionPtr& connection) {
    const auto hmac = [&](HandshakeRole role) {
      return handshake_hmac(key_, role, self_, connection->challenge, connection->hello);
    };
    if (!are_equal(hmac(HandshakeRole::Client), connection->hello.hmac)) {
      reject(connection);
      return;
    }
    connection->answer = hmac(HandshakeRole::Server);
    asio::async_write(connection->socket, bytes_of(connection->answer),
                      server_step(connection, &Impl::await_first_bytes));
  }

  void await_first_bytes(const ConnectionPtr& connection) {
    connection->socket.async_wait(Socket::wait_read, server_step(connection, &Impl::admit));
  }

  void admit(const ConnectionPtr& connection) {
    const int from = connection->hello.worker;
    if (from < 0 || from >= std::ssize(peers_) || peers_[from].incoming || peers_[from].is_lost) {
      reject(connection);
      return;
    }
    unauthenticated_.remove(connection);
    peers_[from].incoming = connection;
    read(from, connection);
  }

  void read(int from, const ConnectionPtr& connection) {
    const int socket = connection->socket.native_handle();
    try {
      if (!connection->receiver) {
        const auto file = connection->is_local ? receive_descriptor(socket) : std::nullopt;
        connection->receiver.emplace(
            socket, file && *file ? Mapping(file->get(), kRing, Mapping::Access::Read) : Mapping());
      }
      if (!connection->receiver->read(
              [&](Frame frame) { callbacks_.frame(from, std::move(frame)); })) {
        lose(from, "has died or shut down");
      }
    } catch (const std::exception& error) {
      lose(from, text("was cut off after a message that could not be read (", error.what(), ")"));
    }
    connection->socket.async_wait(Socket::wait_read, [this, from, connection](std::error_code) {
      if (!peers_[from].is_lost) {
        read(from, connection);
      }
    });
  }

  // The client's side: connecting, the handshake, and then sending.

  /// A completion handler that goes on with `next`, or drops the worker after an error.
  template <typename Next>
  auto client_step(int to, Next next) {
    return [this, to, next, connection = peers_[to].outgoing](std::error_code error, auto...) {
      if (peers_[to].is_lost) {
        return;
      }
      if (error) {
        const WorkerAddress& address = workers_[to];
        drop_worker(to, connection->is_local ? "has died or shut down"
                                             : text("cannot be reached at ", address.ip, " port ",
                                                    address.port, " (", error.message(), ")"));
      } else {
        (this->*next)(to);
      }
    };
  }

  void drain(int to) {
    PeerConnections& peer = peers_[to];
    const FrameSender::SendState state =
        peer.is_lost ? FrameSender::SendState::Drained : peer.sender.resume();
    if (state == FrameSender::SendState::NotConnected) {
      const bool is_local = workers_[to].host_identity == address_.host_identity;
      peer.outgoing = std::make_shared<Connection>(Socket(context_), is_local);
      peer.outgoing->socket.async_connect((is_local ? unix_endpoint : tcp_endpoint)(workers_[to]),
                                          client_step(to, &Impl::read_challenge));
    } else if (state == FrameSender::SendState::Broken) {
      drop_worker(to, "has died or shut down");
    } else if (state != FrameSender::SendState::Drained) {
      peer.outgoing->socket.async_wait(
          state == FrameSender::SendState::SocketFull ? Socket::wait_write : Socket::wait_read,
          client_step(to, &Impl::drain));
    }
  }

  void read_challenge(int to) {
    Connection& connection = *peers_[to].outgoing;
    if (!connection.prepare()) {
      drop_worker(to, "runs as another user");
      return;
    }
    asio::async_read(connection.socket, bytes_of(connection.challenge),
                     client_step(to, &Impl::send_hello));
  }

  void send_hello(int to) {
    Connection& connection = *peers_[to].outgoing;
    connection.hello = {self_, make_nonce()};
    connection.hello.hmac =
        handshake_hmac(key_, HandshakeRole::Client, to, connection.challenge, connection.hello);
    asio::async_write(connection.socket, bytes_of(connection.hello),
                      client_step(to, &Impl::read_answer));
  }

  void read_answer(int to) {
    Connection& connection = *peers_[to].outgoing;
    asio::async_read(connection.socket, bytes_of(connection.answer),
                     client_step(to, &Impl::check_answer));
  }

  void check_answer(int to) {
    Connection& connection = *peers_[to].outgoing;
    if (!are_equal(connection.answer, handshake_hmac(key_, HandshakeRole::Server, to,
                                                     connection.challenge, connection.hello))) {
      drop_worker(to, "could not prove that it belongs to the job");
      return;
    }
    const int socket = connection.socket.native_handle();
    sender(to).open(socket, connection.is_local ? offer_ring(socket) : Mapping());
    drain(to);
  }

  asio::io_context context_{1};
  asio::steady_timer timer_{context_};
  WorkerAddress address_;
  std::list<ListeningSocket> listeners_;
  int self_ = 0;
  std::vector<WorkerAddress> workers_;
  std::string key_;
  Callbacks callbacks_;
  std::vector<PeerConnections> peers_;
  /// Accepted connections that are still in their handshake, oldest first.
  std::list<ConnectionPtr> unauthenticated_;
  /// By worker: when to declare it lost, and why.
  std::map<int, std::pair<Deadline, std::string>> pending_losses_;
  std::thread thread_;
};
// NOLINTEND(misc-no-recursion)

ConnectionManager::ConnectionManager(const std::optional<std::string>& ip)
    : impl_(std::make_unique<Impl>(ip)) {}

ConnectionManager::~ConnectionManager() {
  stop({});
}

const WorkerAddress& ConnectionManager::address() const {
  return impl_->address();
}

void ConnectionManager::set_workers(int self, std::vector<WorkerAddress> workers, std::string key) {
  impl_->set_workers(self, std::move(workers), std::move(key));
}

void ConnectionManager::serve(Callbacks callbacks) {
  impl_->serve(std::move(callbacks));
}

void ConnectionManager::send(int to, const OutgoingFrame& frame) {
  impl_->send(to, frame);
}

std::size_t ConnectionManager::backlog_bytes(int to) const {
  return impl_->sender(to).backlog_bytes();
}

void ConnectionManager::drop_worker(int worker, const std::string& cause) {
  impl_->drop_worker(worker, cause);
}

void ConnectionManager::stop(Milliseconds limit) {
  impl_->stop(limit);
}

}  // namespace isograd::rpc
