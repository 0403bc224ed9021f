#pragma once

#include <isograd/init.h>

#include "base/settings.h"
#include "job/placement.h"

namespace isograd {

class Job;

/// Local. The environment's settings with `options` applied. Throws a `UsageError` for a bad one.
Settings settings_of(const InitOptions& options);

/// As `init`, with `placement` in place of the options' address, rank and size.
Group init_at(const Placement& placement, const InitOptions& options);

/// This rank's number on its machine. The launcher's comes first, because ranks in separate
/// containers do not see each other as neighbours.
int local_rank(const Job& job);

}  // namespace isograd
