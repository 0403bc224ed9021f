#pragma once

#include <ATen/core/ivalue.h>

#include "checkpoint/files.h"
#include "checkpoint/subject.h"

namespace isograd::checkpoint {

/// As `isograd::save`.
void save(const Path& path, const Subject& subject, const c10::IValue& extra,
          const c10::IValue& rank_state);

}  // namespace isograd::checkpoint
