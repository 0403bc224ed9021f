#include "rpc/quiet.h"

#include <algorithm>
#include <thread>

#include "base/interrupt.h"
#include "base/text.h"
#include "rpc/agent.h"

namespace isograd::rpc {
namespace {

constexpr const char* kReport = "isograd.shutdown";
/// What a report itself adds to a worker's activity.
constexpr std::uint64_t kOneCall = 2;

}  // namespace

Quiet::Quiet(Agent& agent) : agent_(agent) {
  agent.define(kReport, [this](int from, bool was_active) {
    const FuturePtr answer = detail::make_future();
    {
      const std::scoped_lock lock(mutex_);
      round_[from] = answer;
      was_active_ = was_active_ || was_active;
    }
    review();
    return c10::IValue(answer);
  });
}

int Quiet::leader() const {
  int worker = 0;
  while (worker != agent_.self() && agent_.is_lost(worker)) {
    ++worker;
  }
  return worker;
}

void Quiet::review() {
  std::unique_lock lock(mutex_);
  for (int worker = 0; worker < agent_.size(); ++worker) {
    if (!round_.contains(worker) && !agent_.is_lost(worker)) {
      return;
    }
  }
  const auto round = std::exchange(round_, {});
  const bool is_quiet = !std::exchange(was_active_, false);
  lock.unlock();
  // The leader's own comes last, because it shuts down on that answer.
  std::for_each(round.rbegin(), round.rend(),
                [&](const auto& answer) { answer.second->markCompleted(is_quiet); });
}

void Quiet::await(Milliseconds timeout) {
  const Deadline deadline(timeout);
  const auto give_up = [&](const char* cause) {
    throw TimeoutError(text("After ", deadline.seconds(), " s of shutdown, ", cause,
                            ". This worker has shut down without waiting for that."));
  };
  std::optional<std::uint64_t> expected;
  while (true) {
    for (Milliseconds pause{1}; !agent_.is_idle();
         pause = std::min(2 * pause, Switchboard::kTick)) {
      if (deadline.passed()) {
        give_up("this worker still had calls to run or to wait for");
      }
      check_interrupt();
      std::this_thread::sleep_for(pause);
    }
    const std::uint64_t activity = agent_.activity();
    const bool was_active = std::exchange(expected, activity + kOneCall) != activity;
    const int to = leader();
    try {
      if (agent_.call({to, kReport, deadline.remaining()}, {was_active}).toBool()) {
        return;
      }
    } catch (const TimeoutError&) {
      give_up("another worker was still busy, or had not called shutdown");
    } catch (const PeerError&) {
      if (to == agent_.self()) {
        throw;
      }
      expected.reset();
    }
  }
}

}  // namespace isograd::rpc
