#include "comm/call_sequencer.h"

#include "base/text.h"
#include "job/job.h"

namespace isograd {

CallSequencer::CallSequencer(std::shared_ptr<Job> job, std::shared_ptr<const GroupInfo> info,
                             CallCounters& counters)
    : job_(std::move(job)), info_(std::move(info)), counters_(counters) {}

CollectiveCall CallSequencer::next(const char* purpose, const Signature& signature) {
  check_origin(origin_);
  CollectiveCall call{.signature = signature, .purpose = purpose};
  call.number = counters_.count_collective(call.title());
  return call;
}

void CallSequencer::run(const CollectiveCall& call, c10::function_ref<void()> task) {
  const Span span(Activity::Call, call.title(), call.number);
  const CallQueue::Turn turn(queue_);
  execute(task);
}

void CallSequencer::execute(c10::function_ref<void()> task) {
  job_->status().check();
  try {
    task();
  } catch (const std::exception& error) {
    job_->status().check();
    job_->fail(Fault::Peer, text("Rank ", job_->rank(), " failed inside a call: ", error.what()));
  }
}

CompletionPtr CallSequencer::completion_for(const CollectiveCall& call) const {
  return std::make_shared<Completion>(job_,
                                      [info = info_, call] { return info->wait_target(call); });
}

}  // namespace isograd
