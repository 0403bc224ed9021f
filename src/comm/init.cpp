#include <isograd/error.h>
#include <isograd/init.h>

#include "base/text.h"
#include "comm/channel.h"
#include "job/placement.h"

namespace isograd {

Group init(const InitOptions& options) {
  Settings settings = Settings::from_environment();
  settings.timeout = options.timeout.value_or(settings.timeout);
  if (settings.timeout <= Milliseconds::zero()) {
    throw UsageError(
        text("init got a timeout of ", settings.timeout.count(), " ms, but it must be positive."));
  }
  const Placement placement = find_placement(options.address, options.rank, options.world_size);
  return Internals::group(
      Channel::start_job(placement.rank, placement.size, meeting_point(placement), settings));
}

}  // namespace isograd
