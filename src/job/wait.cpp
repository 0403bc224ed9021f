#include "job/wait.h"

#include "base/interrupt.h"
#include "base/text.h"
#include "job/job.h"
#include "job/program_threads.h"
#include "trace/recorder.h"
#include "trace/span.h"

namespace isograd {
namespace {

constexpr Milliseconds kReportAfter{250};
/// When the late ranks are named, unless half of the time-out comes sooner.
constexpr Milliseconds kOverdueAfter{60000};
constexpr Milliseconds kCountThreadsEvery{500};

thread_local bool background = false;

}  // namespace

Wait::Wait(Job& job, Milliseconds timeout, std::function<WaitTarget()> target)
    : job_(job),
      target_(std::move(target)),
      deadline_(timeout),
      report_at_(kReportAfter),
      overdue_at_(std::min(kOverdueAfter, timeout / 2)) {}

Wait::~Wait() {
  if (reported_) {
    job_.monitor_->report(std::nullopt);
  }
}

void Wait::check(std::span<const int> late) {
  job_.status().check();
  if (deadline_.passed()) {
    job_.fail(Fault::Timeout,
              text("Rank ", job_.rank(), " waited ", deadline_.seconds(), " s for ",
                   late.empty() ? "the other ranks" : rank_list(late), " in ", target_().call,
                   ". If a rank may take that long, raise ISOGRAD_TIMEOUT."));
  }
  watch();
}

void Wait::watch() {
  if (!job_.monitor_ || !report_at_.passed()) {
    return;
  }
  if (!background && !reported_ && count_threads_at_.passed()) {
    count_threads_at_ = Deadline(kCountThreadsEvery);
    reported_ = !program_has_other_threads();
    if (reported_) {
      job_.report_blocked(target_());
    }
  }
  if (overdue_at_.passed() && !std::exchange(is_overdue_, true)) {
    job_.monitor_->report_overdue(target_(), overdue_at_.seconds());
  }
  if (trace::Recorder* recorder = trace::Recorder::active()) {
    recorder->flush_if_due();
  }
  heed_interrupt();
}

void Wait::heed_interrupt() {
  if (report_at_.passed() && is_interrupted()) {
    job_.give_up(Fault::Peer,
                 text("Rank ", job_.rank(), " was interrupted in ", target_().call, "."));
  }
}

void Wait::mark_background_thread() {
  background = true;
  Span::mark_background_thread();
}

bool Wait::on_background_thread() {
  return background;
}

}  // namespace isograd
