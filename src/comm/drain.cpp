#include "comm/drain.h"

#include "base/text.h"
#include "job/job.h"

namespace isograd {

void drain_calls(Job& job, std::span<const CompletionPtr> pending) {
  const Deadline deadline(kDrainLimit);
  for (const CompletionPtr& completion : pending) {
    if (completion && !completion->settle(deadline)) {
      job.give_up(Fault::Peer, text("Rank ", job.rank(),
                                    " left a group with calls that the others had not made ",
                                    deadline.seconds(), " s later."));
      completion->settle();
    }
  }
}

}  // namespace isograd
