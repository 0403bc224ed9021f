#pragma once

// Lets a steady step of level 3 run on a device without an exchange between the hosts for each
// unit.
//
// A *run* is a series of exchanges in one forward or backward pass, at each of which all ranks have
// requested the same. Once a run has been the same twice in a row, it is a *script*: when the ranks
// next meet at its first exchange, they all go on to launch the rest of it without asking.
//
// That is a commitment. A rank that needs something else first plays the script to its end, sending
// only, and tells the others at the next exchange. So the ranks' launches always match.

#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "sharding/unshard_request.h"

namespace isograd {

/// Local. It has the same state on all ranks, because it sees only what they have exchanged.
class ExchangeScripts {
 public:
  /// Takes note of an exchange, which may start a script. None may be running.
  void observe(std::span<const UnshardRequest> requests);

  [[nodiscard]] bool is_running() const { return !remaining_.empty(); }
  /// Whether a script is running, and `request` is its next one.
  [[nodiscard]] bool expects(const UnshardRequest& request) const;
  UnshardRequest take_next();

 private:
  struct Run {
    UnshardRequest first;
    std::deque<UnshardRequest> rest;
    bool is_script = false;
  };

  Run* find(const UnshardRequest& first);
  void end_run();

  std::vector<Run> known_;
  std::optional<Run> recording_;
  std::deque<UnshardRequest> remaining_;
};

}  // namespace isograd
