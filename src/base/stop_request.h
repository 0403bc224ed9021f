#pragma once

namespace isograd {

/// A process that has the handlers keeps a memory file of this name open. By that `isograd run`
/// finds the processes that will save before they end.
inline constexpr const char* kStopHandlerMark = "isograd-should-stop";

/// Whether this process has had SIGTERM or SIGUSR1 since the first call, which installs their
/// handlers. Those also call any handler that they replace. Thread-safe.
bool has_stop_request();

}  // namespace isograd
