#pragma once

#include <memory>

namespace isograd::trace {

/// Puts the program's `record_function` ranges on the timeline, while any result lives.
std::shared_ptr<void> record_user_ranges();

}  // namespace isograd::trace
