#include "rpc/references.h"

#include "base/text.h"
#include "comm/completion.h"
#include "rpc/agent.h"
#include "rpc/waits.h"

namespace isograd::rpc {
namespace {

/// These names are part of the wire format.
constexpr const char* kPin = "isograd.borrow";
constexpr const char* kUnpin = "isograd.repay";
constexpr const char* kFetch = "isograd.to_here";

using Unpins = std::vector<std::pair<std::uint64_t, std::int64_t>>;

}  // namespace

detail::Reference::~Reference() {
  if (const auto agent = origin_.is_this_process() ? agent_.lock() : nullptr) {
    agent->references().forget(*this);
  }
}

std::shared_ptr<Agent> detail::Reference::agent() const {
  check_origin(origin_);
  std::shared_ptr<Agent> agent = agent_.lock();
  if (!agent) {
    throw UsageError("This RRef is from before shutdown, which has freed its value.");
  }
  return agent;
}

References::References(Agent& agent) : agent_(agent) {
  agent.define(kPin, [this](int from, std::uint64_t id) { pin_for(from, {owned(id)}); });
  agent.define(kUnpin, [this](int from, const Unpins& unpins) {
    for (const auto& [id, count] : unpins) {
      change_pins(from, id, -count, nullptr);
    }
  });
  agent.define(kFetch, [this](int /*from*/, std::uint64_t id) {
    const ReferencePtr reference = owned(id);
    // Keep the reference alive until it has a value. Nothing else does if this call has overtaken
    // the one that makes the value.
    reference->value()->addCallback([reference](c10::ivalue::Future& /*unused*/) {});
    return c10::IValue(reference->value());
  });
}

ReferencePtr References::find_or_add(const ReferenceName& name) {
  agent_.check_id(name.id);
  const std::scoped_lock lock(mutex_);
  std::weak_ptr<Reference>& entry = known_[name.id];
  ReferencePtr reference = entry.lock();
  if (!reference) {
    entry = reference = std::make_shared<Reference>(
        agent_.weak_from_this(), name,
        name.owner == agent_.self() ? detail::make_future() : FuturePtr());
  }
  return reference;
}

ReferencePtr References::owned(std::uint64_t id) {
  ReferencePtr reference = find_or_add({agent_.self(), id});
  if (!reference->value()) {
    refuse_malformed("it takes this worker for the owner of another's reference");
  }
  check_creator(*reference);
  return reference;
}

void References::check_creator(Reference& reference) {
  const int creator = maker_of(reference.name().id);
  if (reference.value() && !reference.is_begun_ && agent_.is_lost(creator) &&
      !reference.is_begun_.exchange(true)) {
    reference.value()->setErrorIfNeeded(std::make_exception_ptr(PeerError(
        text("This RRef has no value: ", agent_.label(creator), ", which made it, has gone."))));
  }
}

ReferencePtr References::own(c10::IValue value) {
  ReferencePtr reference = find_or_add({agent_.self(), unique_id(agent_.self())});
  reference->is_begun_ = true;
  reference->value()->markCompleted(std::move(value));
  return reference;
}

ReferencePtr References::create(int owner, const std::function<FuturePtr(std::uint64_t)>& make) {
  ReferencePtr reference = find_or_add({owner, unique_id(agent_.self())});
  reference->creation_ = make(reference->name().id);
  reference->owner_pins_ += owner == agent_.self() ? 0 : 1;
  return reference;
}

ReferencePtr References::begin_value(int creator, std::uint64_t id) {
  ReferencePtr reference = owned(id);
  if (creator != agent_.self()) {
    pin_for(creator, {reference});
  }
  return reference->is_begun_.exchange(true) ? nullptr : reference;
}

void References::change_pins(int holder, std::uint64_t id, std::int64_t change,
                             ReferencePtr reference) {
  Pin ended;
  const std::scoped_lock lock(mutex_);
  if (stopped_ || agent_.is_lost(holder)) {
    return;
  }
  Pin& pin = pins_[holder][id];
  if (reference) {
    pin.reference.swap(reference);
  }
  pin.count += change;
  if (pin.count == 0) {
    ended = std::move(pin);
    pins_[holder].erase(id);
  }
}

void References::pin_for(int to, const std::vector<ReferencePtr>& references) {
  for (const ReferencePtr& reference : references) {
    change_pins(to, reference->name().id, 1, reference);
  }
}

std::vector<ReferencePtr> References::receive(int from, const std::vector<ReferenceName>& names) {
  std::vector<ReferencePtr> references;
  for (const ReferenceName& name : names) {
    if (name.owner < 0 || name.owner >= agent_.size()) {
      refuse_malformed("a reference names no worker");
    }
    const bool is_mine = name.owner == agent_.self();
    const ReferencePtr& reference =
        references.emplace_back(is_mine ? owned(name.id) : find_or_add(name));
    if (is_mine || from == agent_.self() || (from != name.owner && reference->owner_pins_ > 0)) {
      queue_unpin(from, name.id, 1);
    } else if (from == name.owner) {
      ++reference->owner_pins_;
    } else {
      request_pin(reference)->addCallback(
          [this, from, id = name.id](c10::ivalue::Future& /*unused*/) {
            queue_unpin(from, id, 1);
          });
    }
  }
  return references;
}

FuturePtr References::request_pin(const ReferencePtr& reference) {
  const ObserverScope unobserved(nullptr);
  FuturePtr answer =
      agent_.start({.to = reference->owner(), .function = kPin, .timeout = kNoTimeout},
                   detail::Convert::to_values(reference->name().id));
  answer->addCallback([reference](c10::ivalue::Future& done) {
    reference->owner_pins_ += done.hasError() ? 0 : 1;
  });
  return answer;
}

bool References::confirm(const ReferencePtr& reference) {
  if (reference->value() || reference->was_fetched_) {
    return true;
  }
  if (reference->creation()) {
    return reference->creation()->hasValue();
  }
  if (reference->owner_pins_ > 0) {
    return true;
  }
  // The request of step 3 may still be under way. A second pin does no harm, and waiting for it
  // here spares every called function a round trip before it starts.
  const std::shared_ptr<Agent> agent = reference->agent();
  const FuturePtr answer = agent->references().request_pin(reference);
  return await_until(*answer, agent->deadline(std::nullopt)) && answer->hasValue();
}

void References::queue_unpin(int pinned_on, std::uint64_t id, std::int64_t count) {
  std::unique_lock lock(mutex_);
  const bool is_first = unpins_.empty();
  unpins_[pinned_on].emplace_back(id, count);
  lock.unlock();
  if (is_first) {
    agent_.post([this] { send_unpins(); });
  }
}

void References::send_unpins() {
  std::unique_lock lock(mutex_);
  auto due = std::exchange(unpins_, {});
  lock.unlock();
  for (auto& [pinned_on, unpins] : due) {
    agent_.notify(pinned_on, kUnpin, detail::Convert::to_values(std::move(unpins)));
  }
}

void References::forget(const Reference& reference) {
  {
    const std::scoped_lock lock(mutex_);
    // A message may have brought the same id again, as a new `Reference`, since this one expired.
    if (const auto entry = known_.find(reference.name().id);
        entry != known_.end() && entry->second.expired()) {
      known_.erase(entry);
    }
  }
  if (reference.owner_pins_ > 0) {
    queue_unpin(reference.owner(), reference.name().id, reference.owner_pins_);
  }
}

c10::IValue References::fetch(const ReferencePtr& reference, std::optional<Milliseconds> timeout) {
  if (reference->creation() && reference->creation()->hasError()) {
    std::rethrow_exception(reference->creation()->exception_ptr());
  }
  const FuturePtr& value = reference->value();
  if (!value) {
    c10::IValue copy =
        agent_.call({.to = reference->owner(), .function = kFetch, .timeout = timeout},
                    detail::Convert::to_values(reference->name().id));
    reference->was_fetched_ = true;
    return copy;
  }
  if (const Deadline deadline = agent_.deadline(timeout); !await_until(*value, deadline)) {
    throw TimeoutError(text("The value of an RRef was not made within ", deadline.seconds(),
                            " s. Give to_here more time."));
  }
  return detail::await(*value);
}

std::vector<ReferencePtr> References::all() {
  std::vector<ReferencePtr> references;
  const std::scoped_lock lock(mutex_);
  references.reserve(known_.size());
  for (const auto& [id, entry] : known_) {
    if (ReferencePtr reference = entry.lock()) {
      references.push_back(std::move(reference));
    }
  }
  return references;
}

void References::lose(int worker) {
  for (const ReferencePtr& reference : all()) {
    check_creator(*reference);
  }
  std::unique_lock lock(mutex_);
  const auto dropped = pins_.extract(worker);
  lock.unlock();
}

void References::stop() {
  std::unique_lock lock(mutex_);
  stopped_ = true;
  const auto dropped = std::exchange(pins_, {});
  lock.unlock();
  for (const ReferencePtr& reference : all()) {
    if (reference->value()) {
      reference->value()->setErrorIfNeeded(
          std::make_exception_ptr(UsageError("This RRef's value was not made before shutdown.")));
    }
  }
}

std::size_t References::count() {
  const std::scoped_lock lock(mutex_);
  return known_.size();
}

}  // namespace isograd::rpc
