#pragma once

#include <isograd/group.h>

#include <chrono>
#include <optional>
#include <string>

namespace isograd {

struct InitOptions {
  /// Where the ranks meet: `env://`, `tcp://HOST:PORT` or `file:///PATH`. If it is empty, the
  /// launcher's environment variables decide.
  std::string address;
  /// This process's rank, and the number of ranks. Give both or neither; by default they come from
  /// the launcher's variables.
  std::optional<int> rank;
  std::optional<int> world_size;
  /// The longest wait for other ranks, at start-up and in any call. By default `ISOGRAD_TIMEOUT`
  /// seconds, or 30 minutes.
  std::optional<std::chrono::milliseconds> timeout;
  /// Whether sums add the ranks' terms in rank order between hosts and on GPUs too, as they always
  /// do in shared memory. They then equal, bit for bit, those of one process that adds in that
  /// order, but are slower. It must be the same on all ranks. `ISOGRAD_EXACT=1` also turns it on.
  bool exact = false;
};

/// Joins the job and returns the group of all its ranks. Collective and blocking. With no launcher
/// and no options, the result is a world of one. The process leaves the job when it exits, or when
/// the last object made from this group is destroyed.
Group init(const InitOptions& options = {});

/// Local. Makes this rank's accelerator the current device and returns it, or returns the CPU if
/// the program has none. The ranks of a host take its visible devices in turn, so a rank that sees
/// only one takes device 0.
at::Device select_device(const Group& group);

}  // namespace isograd
