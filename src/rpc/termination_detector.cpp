#include "rpc/termination_detector.h"

#include <algorithm>
#include <thread>

#include "base/interrupt.h"
#include "base/text.h"
#include "rpc/agent.h"

namespace isograd::rpc {
namespace {

constexpr const char* kReport = "isograd.shutdown";
/// A report is itself a call, and adds this much to the worker's activity count.
constexpr std::uint64_t kOneCall = 2;

}  // namespace

TerminationDetector::TerminationDetector(Agent& agent) : agent_(agent) {
  agent.define(kReport, [this](int from, bool was_active) {
    const FuturePtr answer = detail::make_future();
    {
      const std::scoped_lock lock(mutex_);
      round_[from] = answer;
      was_active_ = was_active_ || was_active;
    }
    end_round_if_complete();
    return c10::IValue(answer);
  });
}

int TerminationDetector::collector() const {
  int worker = 0;
  while (worker != agent_.self() && agent_.is_lost(worker)) {
    ++worker;
  }
  return worker;
}

void TerminationDetector::end_round_if_complete() {
  std::unique_lock lock(mutex_);
  for (int worker = 0; worker < agent_.size(); ++worker) {
    if (!round_.contains(worker) && !agent_.is_lost(worker)) {
      return;
    }
  }
  const auto round = std::exchange(round_, {});
  const bool has_terminated = !std::exchange(was_active_, false);
  lock.unlock();
  // The collector answers itself last, because it shuts down on that answer.
  std::for_each(round.rbegin(), round.rend(),
                [&](const auto& answer) { answer.second->markCompleted(has_terminated); });
}

void TerminationDetector::await(Milliseconds timeout) {
  const Deadline deadline(timeout);
  const auto time_out = [&](const char* cause) {
    throw TimeoutError(text("After ", deadline.seconds(), " s of shutdown, ", cause,
                            ". This worker has shut down without waiting for that."));
  };
  std::optional<std::uint64_t> expected;
  while (true) {
    for (Milliseconds pause{1}; !agent_.is_idle();
         pause = std::min(2 * pause, ConnectionManager::kTick)) {
      if (deadline.passed()) {
        time_out("this worker still had calls to run or to wait for");
      }
      check_interrupt();
      std::this_thread::sleep_for(pause);
    }
    const std::uint64_t activity = agent_.activity();
    const bool was_active = std::exchange(expected, activity + kOneCall) != activity;
    const int to = collector();
    try {
      if (agent_.call({to, kReport, deadline.remaining()}, {was_active}).toBool()) {
        return;
      }
    } catch (const TimeoutError&) {
      time_out("another worker was still busy, or had not called shutdown");
    } catch (const PeerError&) {
      if (to == agent_.self()) {
        throw;
      }
      expected.reset();
    }
  }
}

}  // namespace isograd::rpc
