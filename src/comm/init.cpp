#include "comm/init.h"

#include <ATen/DeviceAccelerator.h>
#include <isograd/error.h>
#include <isograd/init.h>

#include <algorithm>

#include "base/text.h"
#include "comm/communicator.h"
#include "comm/start_job.h"
#include "job/job.h"
#include "job/placement.h"

namespace isograd {

Settings settings_of(const InitOptions& options) {
  Settings settings = Settings::from_environment();
  settings.timeout = options.timeout.value_or(settings.timeout);
  settings.exact = settings.exact || options.exact;
  if (settings.timeout <= Milliseconds::zero()) {
    throw UsageError(
        text("init got a timeout of ", settings.timeout.count(), " ms, but it must be positive."));
  }
  return settings;
}

Group init_at(const Placement& placement, const InitOptions& options) {
  const Settings settings = settings_of(options);
  return Internals::group(
      start_job(placement.rank, placement.size, rendezvous_point(placement), settings));
}

Group init(const InitOptions& options) {
  return init_at(find_placement(options.address, options.rank, options.world_size), options);
}

int local_rank(const Job& job) {
  const auto place = std::ranges::find(job.neighbours(), job.rank()) - job.neighbours().begin();
  return local_rank_from_launcher(job.rank(), job.size()).value_or(static_cast<int>(place));
}

at::Device select_device(const Group& group) {
  const std::optional<c10::DeviceType> type = at::accelerator::getAccelerator();
  const int count = type ? at::accelerator::deviceCount() : 0;
  if (count == 0) {
    return at::kCPU;
  }
  const auto index =
      static_cast<c10::DeviceIndex>(local_rank(Internals::comm(group)->job()) % count);
  at::accelerator::setDeviceIndex(index);
  return {*type, index};
}

}  // namespace isograd
