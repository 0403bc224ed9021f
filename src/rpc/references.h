#pragma once

// Distributed reference counting for `RRef`. A worker pins a reference on behalf of another worker,
// its holder, by keeping it alive until that holder unpins it.
// 1. Whoever sends a reference first pins it for the receiver, so it cannot be freed in transit.
//    `remote` likewise makes the owner pin the new value for the caller.
// 2. A receiver that got it from the owner keeps that pin.
// 3. A receiver that got it from a third worker asks the owner for a pin, unless it has one, and
//    then unpins it at the sender. So no holder depends on another for long.
// 4. When a holder's last `RRef` is destroyed, the holder unpins all of its pins at the owner.
// 5. The value is freed when the owner has neither a pin nor an `RRef` for it. The pins of a worker
//    that is lost are dropped.
//
// Messages are handled in any order, so an unpin may overtake its pin. Pin counts are therefore
// signed, and an entry is removed only when its count returns to zero.

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "base/deadline.h"
#include "base/process.h"
#include "rpc/message.h"

namespace isograd::rpc {

class Agent;
class References;

/// One worker's state for a remote value. All of that worker's `RRef`s to the value share it.
class detail::Reference {
 public:
  Reference(std::weak_ptr<Agent> agent, ReferenceName name, FuturePtr value)
      : agent_(std::move(agent)), name_(name), value_(std::move(value)) {}
  Reference(const Reference&) = delete;
  Reference& operator=(const Reference&) = delete;
  ~Reference();

  /// Throws a `UsageError` if the agent that made this reference has been shut down.
  [[nodiscard]] std::shared_ptr<Agent> agent() const;
  [[nodiscard]] const ReferenceName& name() const { return name_; }
  [[nodiscard]] int owner() const { return static_cast<int>(name_.owner); }
  /// The value, which may still be to come. Null except on the owner.
  [[nodiscard]] const FuturePtr& value() const { return value_; }
  /// The call that makes the value. Null except on the worker that made that call.
  [[nodiscard]] const FuturePtr& creation() const { return creation_; }

 private:
  friend class rpc::References;

  const Origin origin_;
  const std::weak_ptr<Agent> agent_;
  const ReferenceName name_;
  const FuturePtr value_;
  FuturePtr creation_;
  /// How many pins the owner holds for this worker. The destructor unpins them.
  std::atomic<std::int64_t> owner_pins_{0};
  /// Whether a copy of the value has come here. It may overtake the answer to `creation_`.
  std::atomic<bool> was_fetched_{false};
  /// On the owner: whether the value is there or being made.
  std::atomic<bool> is_begun_{false};
};

/// One worker's references, and the pins that it holds for others. Thread-safe.
class References {
 public:
  explicit References(Agent& agent);

  /// A reference to `value`, owned by this worker.
  ReferencePtr own(c10::IValue value);
  /// The caller's side of `remote`: a reference to a value that `owner` has yet to make. `make`
  /// gets the new id, and sends the call.
  ReferencePtr create(int owner, const std::function<FuturePtr(std::uint64_t)>& make);
  /// The owner's side of `remote`, when the call arrives. Returns the reference whose value the
  /// caller must set, or null if that value has already failed.
  ReferencePtr begin_value(int creator, std::uint64_t id);

  /// Step 1, for the references of each message that is sent.
  void pin_for(int to, const std::vector<ReferencePtr>& references);
  /// Steps 2 and 3, for the references of each message that is received.
  std::vector<ReferencePtr> receive(int from, const std::vector<ReferenceName>& names);

  /// As `RRef::to_here`.
  c10::IValue fetch(const ReferencePtr& reference, std::optional<Milliseconds> timeout);
  /// Whether the owner has heard of this holder. On the worker that called `remote`, that is known
  /// once the value has been made. Any other holder waits for the owner's pin if it has none yet.
  static bool confirm(const ReferencePtr& reference);

  /// Drops the pins of a worker that has gone, and fails the values whose call it never delivered.
  void lose(int worker);
  /// Drops all pins, and fails the values that are still to come.
  void stop();
  /// How many references this worker has, as their owner or not.
  std::size_t count();

 private:
  friend class detail::Reference;

  struct Pin {
    ReferencePtr reference;
    std::int64_t count = 0;
  };

  ReferencePtr find_or_add(const ReferenceName& name);
  /// The reference `id` that this worker owns. It is added if need be, because a message that uses
  /// it may overtake the call that makes its value.
  ReferencePtr owned(std::uint64_t id);
  /// Asks the owner for a pin on behalf of this worker.
  FuturePtr request_pin(const ReferencePtr& reference);
  void change_pins(int holder, std::uint64_t id, std::int64_t change, ReferencePtr reference);
  /// Unpins are sent in batches, by a task of the internal pool.
  void queue_unpin(int pinned_on, std::uint64_t id, std::int64_t count);
  void send_unpins();
  void forget(const Reference& reference);
  std::vector<ReferencePtr> all();
  /// Fails the value if the worker that called `remote` was lost before its call arrived.
  void check_creator(Reference& reference);

  Agent& agent_;
  /// No `Reference` may be destroyed while this is held, because its destructor takes it.
  std::mutex mutex_;
  std::unordered_map<std::uint64_t, std::weak_ptr<Reference>> known_;
  /// By holder and id.
  std::map<int, std::unordered_map<std::uint64_t, Pin>> pins_;
  /// The unpins to send, by the worker that holds the pins: ids and counts.
  std::map<int, std::vector<std::pair<std::uint64_t, std::int64_t>>> unpins_;
  bool stopped_ = false;
};

}  // namespace isograd::rpc
