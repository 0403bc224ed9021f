#include "comm/start_job.h"

#include <algorithm>

#include "base/text.h"
#include "comm/c10d/device_group.h"
#include "comm/communicator.h"
#include "comm/shm/host.h"
#include "job/job.h"
#include "trace/recorder.h"
#include "trace/user_ranges.h"

namespace isograd {
namespace {

/// Keeps the trace recording for as long as the job lives.
struct TracedJob {
  std::shared_ptr<void> recording;
  std::shared_ptr<void> user_ranges;
  std::shared_ptr<Job> job;
};

/// Ranks with different settings would wait for each other in different transports.
void check_settings(Job& job, const Settings& settings) {
  const auto all = job.exchange("settings", job.everyone(), settings.describe_shared());
  const auto odd = std::ranges::find_if(all, [&](const auto& other) { return other != all[0]; });
  if (odd != all.end()) {
    job.fail(Fault::Mismatch, text("Settings differ between ranks: rank 0 has ", all[0], ", rank ",
                                   odd - all.begin(), " has ", *odd, ". Set the same on all."));
  }
}

}  // namespace

std::shared_ptr<Communicator> start_job(int rank, int size, const RendezvousPoint& point,
                                        const Settings& settings) {
  const auto meet = [&]() -> std::shared_ptr<Monitor> {
    return rendezvous(rank, size, point, Deadline(settings.timeout));
  };
  return start_job(rank, size, meet, settings);
}

std::shared_ptr<Communicator> start_job(int rank, int size,
                                        c10::function_ref<std::shared_ptr<Monitor>()> meet,
                                        const Settings& settings) {
  const auto traced = std::make_shared<TracedJob>();
  // Before the ranks meet, so that none can end the timeline before all have it open.
  traced->recording = trace::Recorder::start(settings.trace, rank, size);
  traced->user_ranges = traced->recording ? trace::record_user_ranges() : nullptr;
  traced->job = make_process_local<Job>(rank, size, size == 1 ? nullptr : meet(), settings);
  JobContext context{settings, {traced, traced->job.get()}};
  check_settings(*context.job, settings);
  context.host = std::make_shared<ShmHost>(*context.job);
  context.device_groups = std::make_shared<DeviceGroups>();
  return Communicator::open(context, "world", context.job->everyone(),
                            SharedTimeout(settings.timeout));
}

}  // namespace isograd
