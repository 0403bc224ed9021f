#include "job/rendezvous.h"

#include <isograd/error.h>

#include <algorithm>
#include <numeric>
#include <sstream>
#include <thread>

#include "base/interrupt.h"
#include "base/network.h"
#include "base/text.h"
#include "job/store_file.h"

namespace isograd {
namespace {

constexpr const char* kContactKey = "isograd/card";
constexpr Milliseconds kPoll{2};
constexpr Milliseconds kRetry{20};
constexpr Milliseconds kAttachLimit{10000};
constexpr Milliseconds kProbeLimit{2000};
constexpr int kMonitorDescriptors = 8;

/// What a rank needs to attach to rank 0.
struct ContactInfo {
  std::string token;
  std::string host_identity;
  Endpoint endpoint;

  [[nodiscard]] std::string encode() const {
    return text(token, " ", host_identity, " ", endpoint.address, " ", endpoint.port);
  }
  static ContactInfo decode(const std::string& encoded) {
    ContactInfo contact;
    std::istringstream(encoded) >> contact.token >> contact.host_identity >>
        contact.endpoint.address >> contact.endpoint.port;
    return contact;
  }
  [[nodiscard]] bool is_reachable() const {
    return !is_loopback(endpoint.address) || host_identity == isograd::host_identity();
  }
  /// The key that a rank on another host sets, to ask rank 0 for an endpoint that is not on
  /// loopback. Its value is the address at which that rank has reached the store, or else loopback.
  [[nodiscard]] std::string remote_key() const { return "isograd/remote/" + token; }
};

BoundedStore open_store(const RendezvousPoint& point, const Deadline& deadline) {
  return {point.open(deadline), point.name, deadline};
}

/// Lets Ctrl-C or the caller end a wait.
void check_wait(const RendezvousPoint& point, const BoundedStore& store) {
  check_interrupt();
  if (point.while_waiting) {
    point.while_waiting(store);
  }
}

/// A barrier of all ranks. Rank 0 enters it last, after it has removed its key and dropped the
/// store.
std::future<std::vector<std::string>> start_barrier(Monitor& monitor, int size) {
  std::vector<int> everyone(size);
  std::iota(everyone.begin(), everyone.end(), 0);
  return monitor.exchange("verdict", std::move(everyone), "");
}

/// Whether `contact` belongs to another rank 0 that is still waiting for its ranks. If so, this
/// probe makes that process fail too, since nobody can tell which of the two the other ranks belong
/// to.
bool is_other_rank_zero_alive(const ContactInfo& contact, int size) {
  if (!contact.is_reachable()) {
    return false;
  }
  Monitor rival(0, size, contact.token, kLoopback);
  // The probe may get the very port that the other has given up, and would then answer itself.
  if (is_loopback(contact.endpoint.address) && rival.endpoint().port == contact.endpoint.port) {
    return false;
  }
  auto answer = rival.attach(contact.endpoint);
  return answer.wait_for(kProbeLimit) == std::future_status::ready && answer.get();
}

/// Writes `contact` to the store. It replaces `stale`, which is this process's earlier one or
/// empty, or one that a dead job has left. It throws if it finds a live one.
void publish(const ContactInfo& contact, std::string stale, int size, const BoundedStore& store,
             const RendezvousPoint& point) {
  while (true) {
    const std::string found = store.compare_set(kContactKey, stale, contact.encode());
    if (found == contact.encode()) {
      return;
    }
    if (is_other_rank_zero_alive(ContactInfo::decode(found), size)) {
      throw MismatchError(text("Two processes claim rank 0 at ", point.name,
                               ". Give each its own rank, and each job its own address."));
    }
    stale = found == stale ? "" : found;
  }
}

/// For rank 0: listens on `address` until all ranks have attached. Returns null if a rank of
/// another host asks for a public endpoint, and then changes `address` to one that suits it.
/// `published` is this process's contact in the store.
std::unique_ptr<Monitor> admit(int size, std::string& address, const BoundedStore& store,
                               const RendezvousPoint& point, const Deadline& deadline,
                               std::string& published) {
  ContactInfo contact{random_token(), host_identity()};
  auto monitor = std::make_unique<Monitor>(0, size, contact.token, address);
  contact.endpoint = monitor->endpoint();
  publish(contact, std::exchange(published, contact.encode()), size, store, point);
  for (auto missing = monitor->unattached(); !missing.empty(); missing = monitor->unattached()) {
    if (store.has(contact.remote_key())) {
      address = public_address_toward({store.get(contact.remote_key()), store.host()});
      store.remove(contact.remote_key());
      return nullptr;
    }
    if (deadline.passed()) {
      monitor->fail(
          {Fault::Timeout, text("After ", deadline.seconds(), " s, ", rank_list(missing), " of ",
                                size, " had not come to ", point.name, ". ", point.advice)});
    }
    if (monitor->status().failed()) {
      break;
    }
    check_wait(point, store);
    std::this_thread::sleep_for(kPoll);
  }
  return monitor;
}

std::unique_ptr<Monitor> meet_as_rank_zero(int size, const RendezvousPoint& point,
                                           const Deadline& deadline) {
  auto store = std::make_unique<BoundedStore>(open_store(point, deadline));
  std::string published;
  std::string address = kLoopback;
  auto monitor = admit(size, address, *store, point, deadline, published);
  if (!monitor && !is_loopback(address)) {
    monitor = admit(size, address, *store, point, deadline, published);
  }
  store->remove(kContactKey);
  store.reset();
  if (point.clean_up) {
    point.clean_up();
  }
  if (!monitor) {
    throw UsageError(text("The job spans several hosts, but ", host_name(),
                          ", the host of rank 0, has only a loopback address."));
  }
  monitor->status().check();
  start_barrier(*monitor, size);
  return monitor;
}

ContactInfo read_contact(const RendezvousPoint& point, const Deadline& deadline) {
  const BoundedStore store = open_store(point, deadline);
  std::string refused;
  while (!deadline.passed()) {
    check_wait(point, store);
    if (store.has(kContactKey)) {
      ContactInfo contact = ContactInfo::decode(store.get(kContactKey));
      if (contact.is_reachable()) {
        return contact;
      }
      if (std::exchange(refused, contact.token) != contact.token) {
        store.compare_set(contact.remote_key(), "", store.host());
      }
    }
    std::this_thread::sleep_for(kPoll);
  }
  throw TimeoutError(text("After ", deadline.seconds(), " s, rank 0 had not come to ", point.name,
                          ". ", point.advice));
}

bool is_admitted(std::future<bool> answer, const Deadline& deadline) {
  const Deadline limit(std::clamp(deadline.remaining(), kProbeLimit, kAttachLimit));
  while (answer.wait_for(kRetry) != std::future_status::ready) {
    if (limit.passed()) {
      return false;
    }
    check_interrupt();
  }
  return answer.get();
}

/// Whether rank 0 lets the job start. It leaves instead if it has to listen on another address.
bool await_start_barrier(Monitor& monitor, int size, const Deadline& deadline) {
  const auto result = start_barrier(monitor, size);
  // Rank 0 can name the ranks that are missing, so its time-out should come first.
  const Deadline patience(deadline.remaining() + kAttachLimit);
  while (true) {
    const bool coordinator_gone = monitor.status().presence(0) != Presence::Here;
    if (result.wait_for(kPoll) == std::future_status::ready) {
      return true;
    }
    monitor.status().check();
    check_interrupt();
    if (monitor.status().presence(0) == Presence::Died) {
      throw PeerError("Rank 0 died during start-up. Look at its output.");
    }
    if (coordinator_gone || patience.passed()) {
      return false;
    }
  }
}

std::unique_ptr<Monitor> meet_as_other_rank(int rank, int size, const RendezvousPoint& point,
                                            const Deadline& deadline) {
  while (true) {
    const ContactInfo contact = read_contact(point, deadline);
    const std::string address = is_loopback(contact.endpoint.address)
                                    ? kLoopback
                                    : public_address_toward({contact.endpoint.address});
    auto monitor = std::make_unique<Monitor>(rank, size, contact.token, address);
    if (is_admitted(monitor->attach(contact.endpoint), deadline) &&
        await_start_barrier(*monitor, size, deadline)) {
      return monitor;
    }
    std::this_thread::sleep_for(kRetry);
    if (deadline.passed()) {
      throw TimeoutError(text("After ", deadline.seconds(), " s, rank 0 had not let rank ", rank,
                              " in at ", contact.endpoint.address, " port ", contact.endpoint.port,
                              ", which ", point.name,
                              " names. Check that rank 0 runs and that this address is open."));
    }
  }
}

}  // namespace

// Debian maps a host's own name to loopback too, but other hosts know it by its public address.
bool means_loopback(const std::string& host) {
  return host == "localhost" || is_loopback(host);
}

std::string serving_address(const std::string& host, const Deadline& deadline) {
  const std::vector<std::string> addresses = resolve(host, deadline);
  const std::string& first = addresses.front();
  return means_loopback(host) || (addresses.size() == 1 && route_to(first) == first)
             ? first
             : kAllAddresses;
}

std::string public_address_toward(const std::vector<std::string>& hosts) {
  for (const std::string& host : hosts) {
    if (std::optional<std::string> route = route_to(host)) {
      return *std::move(route);
    }
  }
  return public_address();
}

bool serves_store(const Placement& placement) {
  const auto* tcp = std::get_if<TcpRendezvous>(&placement.rendezvous);
  return tcp != nullptr && tcp->served_here.value_or(placement.rank == 0) &&
         !tcp->served_by_launcher;
}

RendezvousPoint rendezvous_point(const Placement& placement) {
  if (const auto* file = std::get_if<FileRendezvous>(&placement.rendezvous)) {
    const std::string path = file->path;
    return {
        .open = [path](const Deadline& limit) { return open_file_store(path, limit.remaining()); },
        .clean_up = [path] { remove_store_file_if_unused(path); },
        .name = "file://" + path,
        .advice =
            "Start every rank with that address, or raise ISOGRAD_TIMEOUT. If the ranks do not "
            "share "
            "that folder, as in separate containers, meet at MASTER_ADDR and MASTER_PORT instead."};
  }
  const auto* tcp = std::get_if<TcpRendezvous>(&placement.rendezvous);
  if (tcp == nullptr) {
    return {};
  }
  const bool serves = serves_store(placement);
  RendezvousPoint point{.open =
                            [serves, tcp = *tcp](const Deadline& limit) {
                              return serves ? serve_store(serving_address(tcp.host, limit),
                                                          tcp.port, limit.remaining())
                                                  .store
                                            : connect_store(tcp.host, tcp.port, limit);
                            },
                        .name = text("tcp://", tcp->host, ":", tcp->port)};
  if (serves && means_loopback(tcp->host)) {
    point.advice += " Other hosts cannot reach it: for those, give rank 0 its host's name too.";
  }
  if (serves && placement.rank != 0) {
    // This rank drops the store once it has read the contact record, while the others still need
    // it.
    point.open = [open = point.open, kept = StorePtr()](const Deadline& limit) mutable {
      return kept ? kept : kept = open(limit);
    };
  }
  return point;
}

std::unique_ptr<Monitor> rendezvous(int rank, int size, const RendezvousPoint& point,
                                    const Deadline& deadline) {
  // Rank 0 has two connections from each rank.
  require_descriptors(kMonitorDescriptors + (rank == 0 ? kStoreDescriptors + (2 * size) : 0),
                      "the start of the job");
  try {
    return rank == 0 ? meet_as_rank_zero(size, point, deadline)
                     : meet_as_other_rank(rank, size, point, deadline);
  } catch (const c10::Error& error) {
    if (point.on_store_failure) {
      point.on_store_failure();
    }
    throw PeerError(text("The store at ", point.name,
                         " failed during start-up: ", error.what_without_backtrace()));
  }
}

}  // namespace isograd
