#include "rpc/switchboard.h"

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
#include "base/unix_socket.h"
#include "job/job.h"
#include "rpc/inlet.h"
#include "rpc/outlet.h"
#include "rpc/proof.h"

namespace isograd::rpc {
namespace {

using Protocol = asio::generic::stream_protocol;
using Socket = Protocol::socket;

constexpr std::chrono::seconds kTimeToProve{60};
/// How many connections may be unproven, beyond one for each worker. The oldest makes way.
constexpr std::size_t kSpareStrangers = 64;
constexpr Extent kRing{.bytes = kSlots * kSlotBytes};

struct Connection {
  Connection(Socket socket, bool is_local) : socket(std::move(socket)), is_local(is_local) {}

  /// For a socket that is connected. Says whether its peer may try to prove itself.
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
  const Deadline time_to_prove{kTimeToProve};
  Nonce challenge{};
  Hello hello;
  Proof answer{};
  std::optional<Inlet> inlet;
};

using ConnectionPtr = std::shared_ptr<Connection>;

struct Door {
  asio::basic_socket_acceptor<Protocol> acceptor;
  bool is_local = false;
  std::optional<HiddenFromChildren> hidden;
  /// Whether an error, such as a lack of descriptors, has put off accepting until the next tick.
  bool is_resting = false;
};

/// All but the outlet belong to the switchboard's thread.
struct Peer {
  Outlet outlet;
  ConnectionPtr outgoing;
  ConnectionPtr incoming;
  bool is_lost = false;
};

Protocol::endpoint unix_endpoint(const Address& address) {
  return asio::local::stream_protocol::endpoint('\0' + address.socket_name);
}

Protocol::endpoint tcp_endpoint(const Address& address) {
  return asio::ip::tcp::endpoint(asio::ip::make_address(address.ip), address.port);
}

template <typename Object>
asio::mutable_buffer bytes_of(Object& object) {
  return asio::buffer(&object, sizeof object);
}

/// Hands the peer a new ring, or none if there is no shared memory for one.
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
class Switchboard::Engine {
 public:
  explicit Engine(const std::optional<std::string>& ip)
      : address_{host_identity(), "isograd-" + random_token(), ip.value_or(kLoopback)} {
    Door& local = doors_.emplace_back(
        asio::basic_socket_acceptor<Protocol>(context_, unix_endpoint(address_)), true);
    local.hidden.emplace(local.acceptor.native_handle());
    if (ip) {
      Listener listener = listen_on(*ip, 0);
      address_.port = listener.port;
      Door& outer = doors_.emplace_back(asio::basic_socket_acceptor<Protocol>(
          context_, tcp_endpoint(address_).protocol(), listener.socket.release()));
      outer.hidden.emplace(outer.acceptor.native_handle());
    }
  }

  [[nodiscard]] const Address& address() const { return address_; }
  Outlet& outlet(int worker) { return peers_[worker].outlet; }

  void introduce(int self, std::vector<Address> workers, std::string key) {
    self_ = self;
    workers_ = std::move(workers);
    key_ = std::move(key);
    peers_ = std::vector<Peer>(workers_.size());
  }

  void serve(Handlers handlers) {
    handlers_ = std::move(handlers);
    for (Door& door : doors_) {
      accept(door);
    }
    schedule_tick();
    thread_ = std::thread([this] { context_.run(); });
  }

  void send(int to, const OutgoingFrame& frame) {
    if (outlet(to).send(frame)) {
      asio::post(context_, [this, to] { drain(to); });
    }
  }

  void give_up(int worker, const std::string& cause) {
    if (peers_[worker].incoming) {
      detector_.try_emplace(worker, Deadline(kNewsDelay), cause);
    } else {
      lose(worker, cause);
    }
  }

  void stop(Milliseconds limit) {
    if (thread_.joinable()) {
      const auto has_backlog = [](const Peer& peer) { return peer.outlet.backlog_bytes() > 0; };
      for (const Deadline end(limit); std::ranges::any_of(peers_, has_backlog) && !end.passed();) {
        std::this_thread::sleep_for(Milliseconds(1));
      }
      context_.stop();
      thread_.join();
    }
    std::ranges::for_each(peers_, disconnect);
    std::ranges::for_each(strangers_, &Connection::close);
    doors_.clear();
  }

 private:
  static void disconnect(Peer& peer) {
    peer.outlet.close();
    for (ConnectionPtr* connection : {&peer.outgoing, &peer.incoming}) {
      if (const ConnectionPtr ended = std::exchange(*connection, nullptr)) {
        ended->close();
      }
    }
  }

  void lose(int worker, const std::string& cause) {
    if (!std::exchange(peers_[worker].is_lost, true)) {
      disconnect(peers_[worker]);
      handlers_.lost(worker, cause);
    }
  }

  void schedule_tick() {
    timer_.expires_after(kTick);
    timer_.async_wait([this](std::error_code) {
      while (!strangers_.empty() && strangers_.front()->time_to_prove.passed()) {
        turn_away(strangers_.front());
      }
      for (Door& door : doors_) {
        if (std::exchange(door.is_resting, false)) {
          accept(door);
        }
      }
      for (const auto& [worker, suspicion] : detector_) {
        if (suspicion.first.passed()) {
          lose(worker, suspicion.second);
        }
      }
      handlers_.tick();
      schedule_tick();
    });
  }

  // The acceptor's side.

  void turn_away(const ConnectionPtr& stranger) {
    stranger->close();
    strangers_.remove(stranger);
  }

  /// A completion handler that goes on with `next` unless there was an error.
  template <typename Next>
  auto admitting(const ConnectionPtr& stranger, Next next) {
    return [this, stranger, next](std::error_code error, auto...) {
      if (error || !stranger->socket.is_open()) {
        turn_away(stranger);
      } else {
        (this->*next)(stranger);
      }
    };
  }

  void accept(Door& door) {
    door.acceptor.async_accept([this, &door](std::error_code error, Socket socket) {
      door.is_resting = static_cast<bool>(error);
      if (error) {
        return;
      }
      accept(door);
      const auto stranger = std::make_shared<Connection>(std::move(socket), door.is_local);
      if (!stranger->prepare()) {
        return;
      }
      if (strangers_.size() >= peers_.size() + kSpareStrangers) {
        turn_away(strangers_.front());
      }
      strangers_.push_back(stranger);
      stranger->challenge = make_nonce();
      asio::async_write(stranger->socket, bytes_of(stranger->challenge),
                        admitting(stranger, &Engine::read_hello));
    });
  }

  void read_hello(const ConnectionPtr& stranger) {
    asio::async_read(stranger->socket, bytes_of(stranger->hello),
                     admitting(stranger, &Engine::answer_hello));
  }

  void answer_hello(const ConnectionPtr& stranger) {
    const auto proof = [&](Side side) {
      return connection_proof(key_, side, self_, stranger->challenge, stranger->hello);
    };
    if (!are_equal(proof(Side::Dialler), stranger->hello.proof)) {
      turn_away(stranger);
      return;
    }
    stranger->answer = proof(Side::Acceptor);
    asio::async_write(stranger->socket, bytes_of(stranger->answer),
                      admitting(stranger, &Engine::await_first_bytes));
  }

  void await_first_bytes(const ConnectionPtr& stranger) {
    stranger->socket.async_wait(Socket::wait_read, admitting(stranger, &Engine::admit));
  }

  void admit(const ConnectionPtr& connection) {
    const int from = connection->hello.worker;
    if (from < 0 || from >= std::ssize(peers_) || peers_[from].incoming || peers_[from].is_lost) {
      turn_away(connection);
      return;
    }
    strangers_.remove(connection);
    peers_[from].incoming = connection;
    read(from, connection);
  }

  void read(int from, const ConnectionPtr& connection) {
    const int socket = connection->socket.native_handle();
    try {
      if (!connection->inlet) {
        const auto file = connection->is_local ? receive_descriptor(socket) : std::nullopt;
        connection->inlet.emplace(
            socket, file && *file ? Mapping(file->get(), kRing, Mapping::Access::Read) : Mapping());
      }
      if (!connection->inlet->read([&](Frame frame) { handlers_.frame(from, std::move(frame)); })) {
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

  // The dialler's side.

  /// As `admitting`.
  template <typename Next>
  auto sending(int to, Next next) {
    return [this, to, next, connection = peers_[to].outgoing](std::error_code error, auto...) {
      if (peers_[to].is_lost) {
        return;
      }
      if (error) {
        const Address& address = workers_[to];
        give_up(to, connection->is_local ? "has died or shut down"
                                         : text("cannot be reached at ", address.ip, " port ",
                                                address.port, " (", error.message(), ")"));
      } else {
        (this->*next)(to);
      }
    };
  }

  void drain(int to) {
    Peer& peer = peers_[to];
    const Outlet::Need need = peer.is_lost ? Outlet::Need::Nothing : peer.outlet.resume();
    if (need == Outlet::Need::Connection) {
      const bool is_local = workers_[to].host_identity == address_.host_identity;
      peer.outgoing = std::make_shared<Connection>(Socket(context_), is_local);
      peer.outgoing->socket.async_connect((is_local ? unix_endpoint : tcp_endpoint)(workers_[to]),
                                          sending(to, &Engine::read_challenge));
    } else if (need == Outlet::Need::Repair) {
      give_up(to, "has died or shut down");
    } else if (need != Outlet::Need::Nothing) {
      peer.outgoing->socket.async_wait(
          need == Outlet::Need::Room ? Socket::wait_write : Socket::wait_read,
          sending(to, &Engine::drain));
    }
  }

  void read_challenge(int to) {
    Connection& connection = *peers_[to].outgoing;
    if (!connection.prepare()) {
      give_up(to, "runs as another user");
      return;
    }
    asio::async_read(connection.socket, bytes_of(connection.challenge),
                     sending(to, &Engine::send_hello));
  }

  void send_hello(int to) {
    Connection& connection = *peers_[to].outgoing;
    connection.hello = {self_, make_nonce()};
    connection.hello.proof =
        connection_proof(key_, Side::Dialler, to, connection.challenge, connection.hello);
    asio::async_write(connection.socket, bytes_of(connection.hello),
                      sending(to, &Engine::read_answer));
  }

  void read_answer(int to) {
    Connection& connection = *peers_[to].outgoing;
    asio::async_read(connection.socket, bytes_of(connection.answer),
                     sending(to, &Engine::check_answer));
  }

  void check_answer(int to) {
    Connection& connection = *peers_[to].outgoing;
    if (!are_equal(connection.answer, connection_proof(key_, Side::Acceptor, to,
                                                       connection.challenge, connection.hello))) {
      give_up(to, "could not prove that it belongs to the job");
      return;
    }
    const int socket = connection.socket.native_handle();
    outlet(to).open(socket, connection.is_local ? offer_ring(socket) : Mapping());
    drain(to);
  }

  asio::io_context context_{1};
  asio::steady_timer timer_{context_};
  Address address_;
  std::list<Door> doors_;
  int self_ = 0;
  std::vector<Address> workers_;
  std::string key_;
  Handlers handlers_;
  std::vector<Peer> peers_;
  /// Oldest first.
  std::list<ConnectionPtr> strangers_;
  std::map<int, std::pair<Deadline, std::string>> detector_;
  std::thread thread_;
};
// NOLINTEND(misc-no-recursion)

Switchboard::Switchboard(const std::optional<std::string>& ip)
    : engine_(std::make_unique<Engine>(ip)) {}

Switchboard::~Switchboard() {
  stop({});
}

const Address& Switchboard::address() const {
  return engine_->address();
}

void Switchboard::introduce(int self, std::vector<Address> workers, std::string key) {
  engine_->introduce(self, std::move(workers), std::move(key));
}

void Switchboard::serve(Handlers handlers) {
  engine_->serve(std::move(handlers));
}

void Switchboard::send(int to, const OutgoingFrame& frame) {
  engine_->send(to, frame);
}

std::size_t Switchboard::backlog_bytes(int to) const {
  return engine_->outlet(to).backlog_bytes();
}

void Switchboard::give_up(int worker, const std::string& cause) {
  engine_->give_up(worker, cause);
}

void Switchboard::stop(Milliseconds limit) {
  engine_->stop(limit);
}

}  // namespace isograd::rpc
