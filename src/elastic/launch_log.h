#pragma once

// What an elastic job tells `isograd run`, through keys in the launcher's store.

#include <cstdint>
#include <string>
#include <string_view>

#include "base/text.h"

namespace isograd::elastic {

/// Names a process among all that a launcher has started, by its RANK and its
/// TORCHELASTIC_RESTART_COUNT.
inline std::string launch_id_of(std::string_view rank, std::string_view restart) {
  return text(rank, ".", restart);
}

/// The process has become a member. The other two come once the job has recovered without it: it
/// has died or left, or it was frozen or cut off.
enum class LaunchEvent : std::uint8_t { Joined, Went, FellSilent };

inline std::string key_of(LaunchEvent event, const std::string& launch_id) {
  return text("isograd/elastic/event ", static_cast<int>(event), " of ", launch_id);
}

/// A counter that rises after each event, so that the launcher needs to poll only this.
inline constexpr const char* kLaunchEventsKey = "isograd/elastic/events";

}  // namespace isograd::elastic
