#include "rpc/pending_calls.h"

#include <isograd/error.h>

#include <algorithm>

#include "base/interrupt.h"
#include "base/text.h"
#include "job/wait.h"

namespace isograd::rpc {

PendingCalls::PendingCalls(std::vector<std::string> labels) : callees_(labels.size()) {
  for (std::size_t worker = 0; worker < labels.size(); ++worker) {
    callees_[worker].label = std::move(labels[worker]);
  }
}

std::exception_ptr PendingCalls::loss_of(const PendingCall& call) const {
  const Callee& callee = callees_[call.to];
  return std::make_exception_ptr(
      PeerError(text("No answer to ", call.what, ": ", callee.label, " ", callee.loss, ".")));
}

std::exception_ptr PendingCalls::lateness_of(const PendingCall& call) const {
  return std::make_exception_ptr(TimeoutError(
      text("No answer to ", call.what, " from ", callees_[call.to].label, " within ",
           call.deadline.seconds(), " s. It may still run there. Give the call more time.")));
}

void PendingCalls::await_capacity(const PendingCall& call,
                                  const std::function<std::size_t()>& backlog) {
  std::unique_lock lock(mutex_);
  const Callee& callee = callees_[call.to];
  // Calls that have timed out are no longer pending, but may still be in the backlog.
  while (callee.pending.size() >= kCountLimit ||
         std::max<std::uint64_t>(callee.bytes, backlog()) >= kByteLimit) {
    if (call.deadline.passed()) {
      throw TimeoutError(text("For ", call.deadline.seconds(), " s, ", callee.label,
                              " had no room for ", call.what, ": ", callee.pending.size(),
                              " earlier calls of this worker are still unanswered."));
    }
    capacity_freed_.wait_for(lock, Wait::kPoll);
    lock.unlock();
    check_interrupt();
    lock.lock();
  }
}

std::uint64_t PendingCalls::open(PendingCall call) {
  std::unique_lock lock(mutex_);
  ++activity_;
  Callee& callee = callees_[call.to];
  if (!callee.loss.empty()) {
    ++activity_;
    lock.unlock();
    call.on_done(nullptr, loss_of(call));
    return 0;
  }
  callee.bytes += call.bytes;
  callee.pending.emplace(++last_id_, std::move(call));
  return last_id_;
}

PendingCalls::PendingCall PendingCalls::take(Callee& callee, std::uint64_t id) {
  ++activity_;
  PendingCall call = std::move(callee.pending.extract(id).mapped());
  callee.bytes -= call.bytes;
  capacity_freed_.notify_all();
  return call;
}

bool PendingCalls::answer(int from, std::uint64_t id, const std::shared_ptr<Frame>& frame) {
  std::unique_lock lock(mutex_);
  if (!callees_[from].pending.contains(id)) {
    return false;
  }
  const PendingCall call = take(callees_[from], id);
  lock.unlock();
  call.on_done(frame, nullptr);
  return true;
}

void PendingCalls::expire() {
  std::vector<PendingCall> late;
  {
    const std::scoped_lock lock(mutex_);
    for (Callee& callee : callees_) {
      for (auto next = callee.pending.begin(); next != callee.pending.end();) {
        if (const auto& [id, call] = *next++; call.deadline.passed()) {
          late.push_back(take(callee, id));
        }
      }
    }
  }
  for (const PendingCall& call : late) {
    call.on_done(nullptr, lateness_of(call));
  }
}

void PendingCalls::lose(int worker, const std::string& cause) {
  std::vector<PendingCall> ended;
  {
    const std::scoped_lock lock(mutex_);
    Callee& callee = callees_[worker];
    if (callee.loss.empty()) {
      callee.loss = cause;
    }
    while (!callee.pending.empty()) {
      ended.push_back(take(callee, callee.pending.begin()->first));
    }
  }
  for (const PendingCall& call : ended) {
    call.on_done(nullptr, loss_of(call));
  }
}

bool PendingCalls::is_lost(int worker) {
  const std::scoped_lock lock(mutex_);
  return !callees_[worker].loss.empty();
}

bool PendingCalls::is_empty() {
  const std::scoped_lock lock(mutex_);
  return std::ranges::all_of(callees_, [](const Callee& each) { return each.pending.empty(); });
}

}  // namespace isograd::rpc
