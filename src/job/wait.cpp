#include "job/wait.h"

#include "base/text.h"
#include "job/job.h"

namespace isograd {
namespace {

constexpr Milliseconds kReportAfter{250};

thread_local bool background = false;

}  // namespace

Wait::Wait(Job& job, Milliseconds timeout, std::function<Need()> need)
    : job_(job), need_(std::move(need)), deadline_(timeout), report_at_(kReportAfter) {}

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
                   late.empty() ? "the other ranks" : rank_list(late), " in ", need_().call,
                   ". If a rank may take that long, raise ISOGRAD_TIMEOUT."));
  }
  watch();
}

void Wait::watch() {
  if (!reported_ && !background && job_.monitor_ && report_at_.passed()) {
    reported_ = true;
    job_.report_blocked(need_());
  }
}

void Wait::mark_background_thread() {
  background = true;
}

bool Wait::on_background_thread() {
  return background;
}

}  // namespace isograd
