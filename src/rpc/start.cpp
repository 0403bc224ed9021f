#include "rpc/start.h"

#include <c10/util/ScopeExit.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <iomanip>
#include <mutex>
#include <sstream>

#include "base/text.h"
#include "compat/autograd_graph.h"
#include "job/job.h"
#include "rpc/handshake.h"

namespace isograd::rpc {
namespace {

/// The version of the wire format: frames, messages and built-in functions.
constexpr int kProtocol = 1;
constexpr std::size_t kLongestName = 127;

struct AgentHolder {
  const Origin origin;
  std::mutex mutex;
  /// From the start of `init_rpc` to the end of `shutdown`.
  std::atomic<bool> is_taken{false};
  bool is_stopping = false;
  std::shared_ptr<Agent> agent;
  std::unique_ptr<AtExit> at_exit;
};

/// Never destroyed. A forked child leaves its parent's behind, and may start an agent of its own.
AgentHolder& agent_holder() {
  static std::atomic<AgentHolder*> instance{new AgentHolder};
  if (AgentHolder* old = instance; !old->origin.is_this_process()) {
    instance.compare_exchange_strong(old, new AgentHolder);
  }
  return *instance;
}

auto& service_maker() {
  static std::function<std::unique_ptr<AutogradService>(Agent&)> make;
  return make;
}

/// What a worker tells the others about itself.
struct WorkerDetails {
  int protocol = kProtocol;
  std::string name;
  WorkerAddress address;
  std::string token = random_token();
  /// The HMAC of `token` under ISOGRAD_SECRET, which lets workers compare secrets without sending
  /// them. Empty if there is no secret.
  std::string secret_hmac;

  [[nodiscard]] std::string encode() const {
    return text(protocol, " ", std::quoted(name), " ", address.host_identity, " ",
                address.socket_name, " ", address.ip, " ", address.port, " ", token, " ",
                secret_hmac);
  }
  static WorkerDetails decode(const std::string& encoded) {
    WorkerDetails worker;
    std::istringstream(encoded) >> worker.protocol >> std::quoted(worker.name) >>
        worker.address.host_identity >> worker.address.socket_name >> worker.address.ip >>
        worker.address.port >> worker.token >> worker.secret_hmac;
    return worker;
  }
  [[nodiscard]] std::string hmac_of(const std::string& secret) const {
    std::string digits;
    if (!secret.empty()) {
      for (const unsigned byte : hmac_sha256(secret, "card " + token)) {
        digits += text(std::hex, std::setfill('0'), std::setw(2), byte);
      }
    }
    return digits;
  }
};

/// Collective. Runs `step`, and returns every worker's result. If it throws on one, this throws on
/// all.
std::vector<std::string> exchange_or_throw(const GroupInfo& info, const char* key,
                                           const std::function<std::string()>& step) {
  std::string outcome;
  try {
    outcome = "+" + step();
  } catch (const std::exception& error) {
    outcome = text("-", error.what());
  }
  std::vector<std::string> outcomes =
      info.job->exchange(text("rpc ", key, "/", info.id), info.members, outcome);
  for (int rank = 0; rank < info.size(); ++rank) {
    const bool failed = outcomes[rank].starts_with('-');
    outcomes[rank].erase(0, 1);
    if (failed) {
      throw UsageError(text("init_rpc failed on rank ", rank, ": ", outcomes[rank]));
    }
  }
  return outcomes;
}

void check_arguments(const std::string& name, const Options& options) {
  const auto is_allowed = [](unsigned char character) {
    return (character < 128 && std::isalnum(character) != 0) || character == '_' ||
           character == ':' || character == '-';
  };
  if (name.empty() || name.size() > kLongestName || !std::ranges::all_of(name, is_allowed)) {
    throw UsageError(text("A worker's name must be 1 to ", kLongestName,
                          " letters, digits, underscores, colons or dashes."));
  }
  if (options.num_worker_threads < 1 || options.rpc_timeout <= Milliseconds::zero()) {
    throw UsageError(text("num_worker_threads is ", options.num_worker_threads,
                          " and rpc_timeout is ", options.rpc_timeout.count(),
                          " ms, but both must be positive."));
  }
}

/// Checks versions, names and secrets. If one worker throws, all do: when any two secrets differ,
/// every worker's differs from some other's.
void compare(const std::vector<WorkerDetails>& workers, int self, const std::string& secret) {
  std::map<std::string, int> ranks;
  for (int rank = 0; rank < std::ssize(workers); ++rank) {
    const WorkerDetails& worker = workers[rank];
    if (worker.protocol != kProtocol) {
      throw UsageError(text("Rank ", rank, " speaks version ", worker.protocol,
                            " of RPC, and rank ", self, " version ", kProtocol,
                            ". Use one release of isograd."));
    }
    if (const auto [first, is_new] = ranks.emplace(worker.name, rank); !is_new) {
      throw UsageError(text("The worker name \"", worker.name, "\" is not unique: ranks ",
                            first->second, " and ", rank, " both have it."));
    }
    if (worker.secret_hmac != worker.hmac_of(secret)) {
      throw UsageError(text("ISOGRAD_SECRET differs between ranks ", self, " and ", rank,
                            ". Give all workers the same one."));
    }
  }
}

void stop_agent(const ShutdownOptions& options) {
  AgentHolder& state = agent_holder();
  std::unique_lock lock(state.mutex);
  if (!state.agent || std::exchange(state.is_stopping, true)) {
    return;
  }
  std::shared_ptr<Agent> agent = state.agent;
  lock.unlock();
  const auto stop = c10::make_scope_exit([&] {
    agent->stop();
    lock.lock();
    state.agent.reset();
    state.is_taken = state.is_stopping = false;
    lock.unlock();
  });
  if (options.graceful) {
    agent->await_termination(options.timeout);
  }
}

void stop_abruptly() {
  stop_agent({.graceful = false});
}

/// Arranges for the agent to stop early in `exit`. Statics are destroyed in reverse order, so those
/// that libraries make later, for the agent's threads, would otherwise go while the threads run.
void stop_early_in_exit() {
  // The main thread's thread-locals are destroyed before any static.
  if (::gettid() == ::getpid()) {
    thread_local const auto guard = c10::make_scope_exit(&stop_abruptly);
  }
  // If another thread exits, stop at least before OpenSSL's clean-up, which OpenSSL registers at
  // its first use.
  static std::once_flag once;
  std::call_once(once, [] {
    make_nonce();
    static_cast<void>(std::atexit(stop_abruptly));
  });
}

void publish(const std::shared_ptr<Agent>& agent) {
  stop_early_in_exit();
  // After a fork, Python's autograd engine rebuilds itself at its first use, without a lock. Any
  // operation that saves a tensor uses it, so the first calls to be served would race.
  initialize_autograd_engine();
  // A new exit handler, so that it runs before the handler of the agent's job. The old one is
  // destroyed after the lock has been released.
  auto at_exit = std::make_unique<AtExit>(stop_abruptly);
  const std::scoped_lock lock(agent_holder().mutex);
  agent_holder().agent = agent;
  agent_holder().at_exit.swap(at_exit);
  agent->serve();
}

}  // namespace

void register_service(std::function<std::unique_ptr<AutogradService>(Agent&)> make) {
  service_maker() = std::move(make);
}

std::shared_ptr<Agent> current_agent() {
  const std::scoped_lock lock(agent_holder().mutex);
  if (!agent_holder().agent) {
    throw UsageError("RPC is not running in this process. Call init_rpc first.");
  }
  return agent_holder().agent;
}

void check_not_started() {
  if (agent_holder().is_taken) {
    throw UsageError("RPC is already initialized in this process. Call shutdown first.");
  }
}

void start_agent(const std::string& name, const std::shared_ptr<Communicator>& comm,
                 const Options& options, const StartTest& test) {
  {
    const std::scoped_lock lock(agent_holder().mutex);
    check_not_started();
    agent_holder().is_taken = true;
  }
  auto undo_start = c10::make_scope_exit([] { agent_holder().is_taken = false; });
  const auto begin = [&](StartupPhase phase) {
    if (test.before) {
      test.before(phase);
    }
  };
  const GroupInfo& info = comm->info();
  const std::string& secret = comm->context().settings.secret;

  std::unique_ptr<ConnectionManager> connections;
  const auto listen_and_describe = [&] {
    begin(StartupPhase::Listen);
    check_arguments(name, options);
    const bool spans_hosts = !std::ranges::all_of(info.members, [&](int rank) {
      return std::ranges::binary_search(info.job->neighbours(), rank);
    });
    if (spans_hosts || !secret.empty()) {
      check_secret_length(secret);
    }
    connections = std::make_unique<ConnectionManager>(
        spans_hosts ? std::optional(info.job->address()) : std::nullopt);
    WorkerDetails worker{.name = name, .address = connections->address()};
    worker.secret_hmac = worker.hmac_of(secret);
    begin(StartupPhase::Exchange);
    return worker.encode();
  };
  const std::vector<WorkerDetails> workers =
      c10::fmap(exchange_or_throw(info, "cards", listen_and_describe), &WorkerDetails::decode);
  compare(workers, info.rank, secret);
  // The key includes rank 0's random token, which keeps apart jobs that have the same secret or
  // none.
  connections->set_workers(
      info.rank, c10::fmap(workers, [](const WorkerDetails& worker) { return worker.address; }),
      workers.front().token + secret);

  std::shared_ptr<Agent> agent;
  const auto make_services = [&] {
    agent = std::make_shared<Agent>(
        comm, c10::fmap(workers, [](const WorkerDetails& worker) { return worker.name; }),
        std::move(connections), options);
    if (test.serves_early) {
      publish(agent);
    }
    begin(StartupPhase::MakeServices);
    agent->add_service(service_maker()(*agent));
    begin(StartupPhase::Agree);
    return std::string();
  };
  if (test.serves_early) {
    make_services();
  } else {
    exchange_or_throw(info, "ready", make_services);
    begin(StartupPhase::Serve);
    publish(agent);
  }
  undo_start.release();
}

void init_rpc(const std::string& name, const Group& group, const Options& options) {
  start_agent(name, Internals::comm(group), options);
}

void shutdown(const ShutdownOptions& options) {
  current_agent();
  if (ThreadPool::depth()) {
    throw UsageError("shutdown would wait for the remote call or the callback that has called it.");
  }
  stop_agent(options);
}

}  // namespace isograd::rpc
