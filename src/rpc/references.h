#pragma once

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

/// What one worker has of a remote reference. All of its `RRef`s to that value share it.
class detail::Reference {
 public:
  Reference(std::weak_ptr<Agent> agent, ReferenceName name, FuturePtr value)
      : agent_(std::move(agent)), name_(name), value_(std::move(value)) {}
  Reference(const Reference&) = delete;
  Reference& operator=(const Reference&) = delete;
  ~Reference();

  /// Throws a `UsageError` if it has been shut down.
  [[nodiscard]] std::shared_ptr<Agent> agent() const;
  [[nodiscard]] const ReferenceName& name() const { return name_; }
  [[nodiscard]] int owner() const { return static_cast<int>(name_.owner); }
  /// Null except on the owner.
  [[nodiscard]] const FuturePtr& value() const { return value_; }
  /// The call that makes the value. Null except on the worker that made that call.
  [[nodiscard]] const FuturePtr& creation() const { return creation_; }
  /// Whether the owner is known to have heard of this holder.
  [[nodiscard]] bool is_confirmed() const;

 private:
  friend class rpc::References;

  const Origin origin_;
  const std::weak_ptr<Agent> agent_;
  const ReferenceName name_;
  const FuturePtr value_;
  FuturePtr creation_;
  /// How many of the owner's loans it repays at its end.
  std::atomic<std::int64_t> owner_pins_{0};
  /// On the owner: whether the value is there or being made.
  std::atomic<bool> is_begun_{false};
};

/// Keeps each value alive for as long as some worker refers to it. Thread-safe.
///
/// Whoever sends a reference keeps it, as a **loan**, until the receiver repays. A holder repays
/// the owner when it lets go. It repays anyone else once it has a loan from the owner, so that no
/// holder depends on another for longer than a message. Loans are signed counts, and so it does not
/// matter in which order a worker hears of them.
class References {
 public:
  explicit References(Agent& agent);

  ReferencePtr own(c10::IValue value);
  /// For a value that `owner` is about to be asked for. `make` sends that call, given the id.
  ReferencePtr create(int owner, const std::function<FuturePtr(std::uint64_t)>& make);
  /// For the owner, when that call arrives. Null if the value has failed meanwhile.
  ReferencePtr begin_value(int creator, std::uint64_t id);

  /// For the references of each message that is sent, and of each that is received.
  void pin_for(int to, const std::vector<ReferencePtr>& references);
  std::vector<ReferencePtr> receive(int from, const std::vector<ReferenceName>& names);

  /// As `RRef::to_here`.
  c10::IValue fetch(const ReferencePtr& reference, std::optional<Milliseconds> timeout);

  /// Forgives the loans of a worker that has gone.
  void lose(int worker);
  /// Drops all loans, and fails the values that are still to come.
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
  /// The owner's reference, which may be asked for before the call that makes its value has come.
  ReferencePtr owned(std::uint64_t id);
  void change_pins(int holder, std::uint64_t id, std::int64_t change, ReferencePtr reference);
  void queue_unpin(int pinned_on, std::uint64_t id, std::int64_t count);
  void send_unpins();
  void forget(const Reference& reference);
  std::vector<ReferencePtr> all();
  /// Fails a value whose making can no longer begin.
  void check_creator(Reference& reference);

  Agent& agent_;
  /// No reference may be destroyed under it.
  std::mutex mutex_;
  std::unordered_map<std::uint64_t, std::weak_ptr<Reference>> known_;
  /// By borrower and id.
  std::map<int, std::unordered_map<std::uint64_t, Pin>> pins_;
  /// By lender: ids and counts.
  std::map<int, std::vector<std::pair<std::uint64_t, std::int64_t>>> unpins_;
  bool stopped_ = false;
};

}  // namespace isograd::rpc
