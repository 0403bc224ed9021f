#include "dist_autograd/contexts.h"

#include <isograd/dist_autograd.h>

#include "base/text.h"
#include "dist_autograd/distributed_pass.h"
#include "rpc/start.h"

namespace isograd::dist_autograd {
namespace {

constexpr const char* kRelease = "isograd.release";

[[maybe_unused]] const bool kRegistered = [] {
  rpc::register_service([](rpc::Agent& agent) { return std::make_unique<Contexts>(agent); });
  return true;
}();

}  // namespace

Contexts::Contexts(rpc::Agent& agent) : agent_(agent) {
  agent.define(kRelease,
               [this](int from, std::int64_t id, std::int64_t count) { release(id, from, count); });
  define_backward(agent, *this);
  define_optimizer(agent);
}

std::shared_ptr<LocalContext> Contexts::update(std::int64_t id, int from, std::int64_t change,
                                               Release release) {
  agent_.check_id(id);
  std::unique_lock lock(mutex_);
  ContextEntry& entry = entries_[id];
  entry.local_context =
      entry.local_context ? entry.local_context : std::make_shared<LocalContext>(id);
  std::shared_ptr<LocalContext> local_context = entry.local_context;
  const bool is_orphan = agent_.is_lost(from);
  entry.balances[from] += change;
  if (entry.balances[from] == 0 || is_orphan) {
    entry.balances.erase(from);
  }
  // A worker that has gone will send no release.
  const int maker = rpc::maker_of(id);
  const bool is_released = entry.is_released =
      entry.is_released || release == Release::Yes || agent_.is_lost(maker) ||
      (is_orphan && entry.balances.empty() && maker != agent_.self());
  if (is_released && entry.balances.empty()) {
    entries_.erase(id);
  }
  lock.unlock();
  if (is_released) {
    for (const auto& [worker, count] : local_context->close()) {
      agent_.notify(worker, kRelease, {id, count});
    }
  }
  return local_context;
}

std::shared_ptr<LocalContext> Contexts::open() {
  return update(static_cast<std::int64_t>(rpc::unique_id(agent_.self())), agent_.self(), 0,
                Release::No);
}

void Contexts::release(std::int64_t id, int from, std::int64_t count) {
  update(id, from, -count, Release::Yes);
}

rpc::CallObserverPtr Contexts::join(int from, const rpc::AutogradTag& tag) {
  return update(tag.context, from, 1, Release::No);
}

std::map<std::int64_t, Contexts::ContextEntry> Contexts::snapshot() {
  const std::scoped_lock lock(mutex_);
  return entries_;
}

void Contexts::lose(int worker) {
  for (const auto& [id, entry] : snapshot()) {
    if (const auto pass = entry.local_context->pass(); pass && pass->initiator() == worker) {
      pass->abort(std::make_exception_ptr(PeerError(
          text("The backward pass of ", agent_.label(worker), " has lost that worker."))));
      entry.local_context->end_pass(pass->id());
    }
    if (entry.balances.contains(worker) || rpc::maker_of(id) == worker) {
      update(id, worker, 0, Release::No);
    }
  }
}

void Contexts::stop() {
  // Every worker counts as lost by now, so a context that still comes is released at once.
  for (const auto& [id, entry] : snapshot()) {
    entry.local_context->close();
  }
}

std::shared_ptr<LocalContext> Contexts::find(std::int64_t id) {
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(id);
  return found == entries_.end() || found->second.is_released ? nullptr
                                                              : found->second.local_context;
}

std::shared_ptr<LocalContext> Contexts::get(std::int64_t id) {
  std::shared_ptr<LocalContext> local_context = find(id);
  if (!local_context) {
    throw UsageError(text("There is no autograd context ", id, " on ", agent_.label(agent_.self()),
                          ". It has been released, or none of its calls has come here."));
  }
  return local_context;
}

std::size_t Contexts::count() {
  const std::scoped_lock lock(mutex_);
  return entries_.size();
}

struct Context::State {
  explicit State(const std::shared_ptr<rpc::Agent>& running)
      : agent(running), local_context(Contexts::of(*running).open()) {}

  const Origin origin;
  const std::weak_ptr<rpc::Agent> agent;
  const std::shared_ptr<LocalContext> local_context;
  const rpc::ObserverScope scope{local_context};
};

Context::Context() : state_(std::make_unique<State>(rpc::current_agent())) {}

Context::~Context() {
  if (const auto agent = state_->origin.is_this_process() ? state_->agent.lock() : nullptr) {
    Contexts::of(*agent).release(id(), agent->self(), 0);
  }
}

std::int64_t Context::id() const {
  return state_->local_context->id();
}

c10::Dict<at::Tensor, at::Tensor> get_gradients(std::int64_t context_id) {
  return Contexts::of(*rpc::current_agent()).get(context_id)->gradients();
}

}  // namespace isograd::dist_autograd
