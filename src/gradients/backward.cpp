#include "gradients/backward.h"

#include <isograd/error.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <set>
#include <vector>

#include "base/text.h"
#include "compat/autograd.h"
#include "compat/autograd_threads.h"
#include "trace/span.h"

namespace isograd {
namespace {

namespace autograd = torch::autograd;

constexpr std::uint64_t kNobody = 0;

/// The listeners that one of autograd's tasks has reached. The task's final callback owns it.
/// Autograd drops that callback unrun if the task throws, so an unsettled end is a failure.
struct Ticket {
  Ticket(int task, std::uint64_t aborts) : task(task), aborts(aborts) {}
  Ticket(const Ticket&) = delete;
  Ticket& operator=(const Ticket&) = delete;
  ~Ticket();

  const int task;
  /// How many aborts came before it. Nested tasks fail together, and count once.
  const std::uint64_t aborts;
  std::set<std::uint64_t> listeners;
  bool settled = false;
  std::unique_ptr<Span> span = std::make_unique<Span>(Activity::Backward, "backward");
};

struct Registry {
  std::mutex mutex;
  std::map<std::uint64_t, std::weak_ptr<BackwardListener>> listeners;
  std::map<int, std::weak_ptr<Ticket>> tickets;
  /// How many nested tasks of each listener have ended without reaching their enclosing task.
  std::map<std::uint64_t, int> in_transit;
  std::uint64_t last_id = kNobody;
  std::uint64_t aborts = 0;
};

/// Never destroyed: a wrapper with static storage may outlive it.
Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

void abort_all_but(std::uint64_t spared, Clearing clearing = Clearing::Now) {
  std::map<std::uint64_t, std::weak_ptr<BackwardListener>> listeners;
  {
    const std::scoped_lock lock(registry().mutex);
    ++registry().aborts;
    registry().in_transit.clear();
    listeners = registry().listeners;
  }
  for (const auto& [id, weak] : listeners) {
    if (const auto listener = weak.lock(); listener && id != spared) {
      listener->abort_backward(clearing);
    }
  }
}

Ticket::~Ticket() {
  std::unique_lock lock(registry().mutex);
  registry().tickets.erase(task);
  const bool failed = !settled && aborts == registry().aborts;
  lock.unlock();
  if (failed) {
    Enrolment::abort_all();
  }
}

void end_task(const std::shared_ptr<Ticket>& ticket);

void follow(std::uint64_t listener) {
  const int task = autograd::get_current_graph_task_id();
  std::shared_ptr<Ticket> ticket;
  const std::scoped_lock lock(registry().mutex);
  ticket = registry().tickets[task].lock();
  if (!ticket) {
    ticket = std::make_shared<Ticket>(task, registry().aborts);
    registry().tickets[task] = ticket;
    autograd::Engine::get_default_engine().queue_callback([ticket] { end_task(ticket); });
  }
  ticket->listeners.insert(listener);
}

void count_in_transit(const Ticket& ticket, int change) {
  const std::scoped_lock lock(registry().mutex);
  if (ticket.aborts == registry().aborts) {
    for (const std::uint64_t listener : ticket.listeners) {
      registry().in_transit[listener] += change;
    }
  }
}

/// Runs in the enclosing task, after the node that started a nested one.
class HandOver final : public autograd::FunctionPostHook {
 public:
  explicit HandOver(std::shared_ptr<Ticket> ticket) : ticket_(std::move(ticket)) {
    count_in_transit(*ticket_, 1);
  }
  autograd::variable_list operator()(const autograd::variable_list& outputs,
                                     const autograd::variable_list& /*inputs*/) override {
    if (const auto ticket = std::exchange(ticket_, nullptr)) {
      ticket->settled = true;
      count_in_transit(*ticket, -1);
      std::ranges::for_each(ticket->listeners, follow);
    }
    return outputs;
  }

 private:
  std::shared_ptr<Ticket> ticket_;
};

void end_task(const std::shared_ptr<Ticket>& ticket) {
  const std::unique_ptr<Span> span = std::move(ticket->span);
  if (const NodePtr enclosing = autograd::get_current_node()) {
    enclosing->add_post_hook(std::make_unique<HandOver>(ticket));
    return;
  }
  ticket->settled = true;
  std::vector<std::pair<std::uint64_t, std::weak_ptr<BackwardListener>>> listeners;
  bool interrupted = false;
  {
    const std::scoped_lock lock(registry().mutex);
    for (const std::uint64_t id : ticket->listeners) {
      if (const auto found = registry().listeners.find(id); found != registry().listeners.end()) {
        listeners.emplace_back(*found);
        interrupted |= registry().in_transit[id] != 0;
      }
    }
  }
  if (interrupted) {
    // A node threw after its nested task had ended, and its graph is still alive.
    abort_all_but(kNobody);
    throw StepAbortedError(
        "An earlier backward pass threw before it had ended. Gradients are cleared on every rank; "
        "start the step again.");
  }
  for (const auto& [id, weak] : listeners) {
    try {
      if (const auto listener = weak.lock()) {
        listener->finish_backward();
      }
    } catch (...) {
      abort_all_but(id);
      throw;
    }
  }
}

}  // namespace

std::string describe_abort(const std::vector<int>& ranks) {
  return text("The backward pass threw on ", rank_list(ranks),
              ". Gradients are cleared on every rank; start the step again.");
}

Enrolment::Enrolment(std::weak_ptr<BackwardListener> listener) {
  const std::scoped_lock lock(registry().mutex);
  id_ = ++registry().last_id;
  registry().listeners.emplace(id_, std::move(listener));
}

Enrolment::~Enrolment() {
  const std::scoped_lock lock(registry().mutex);
  registry().listeners.erase(id_);
  registry().in_transit.erase(id_);
}

std::vector<std::shared_ptr<BackwardListener>> Enrolment::listeners() {
  std::vector<std::shared_ptr<BackwardListener>> all;
  const std::scoped_lock lock(registry().mutex);
  for (const auto& [id, weak] : registry().listeners) {
    if (auto listener = weak.lock()) {
      all.push_back(std::move(listener));
    }
  }
  return all;
}

void Enrolment::follow_current_backward() {
  const int task = autograd::get_current_graph_task_id();
  if (std::exchange(followed_task_, task) != task) {
    follow(id_);
  }
}

void Enrolment::abort_all() {
  abort_all_but(kNobody, on_autograd_worker() ? Clearing::AtTheNextPass : Clearing::Now);
}

void Enrolment::abort_the_others() const {
  abort_all_but(id_);
}

}  // namespace isograd
