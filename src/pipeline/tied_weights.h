#pragma once

// The two ways to keep the copies of a tied weight equal, one of which precedes each pipeline call.

#include <cstdint>
#include <string>

#include "pipeline/stage_parameters.h"

namespace isograd {

/// Collective, for `Shared::Transmit`. Gives every copy the values and the `requires_grad` of the
/// weight's first user.
void transmit_tied_weights(const StageParameters& parameters);

/// Collective, for `Shared::Replicate`. Compares a sample of each weight's elements, which `round`
/// selects. Returns a message about the first weight whose copies differ, or an empty string.
///
/// A reducer's `DriftCheck` reads every element, but may take many steps to reach a given weight,
/// and can be turned off. This catches the usual mistakes, which affect a whole weight, before the
/// next call computes with it: other optimizer settings on one stage, or a copy frozen on one stage
/// only.
[[nodiscard]] std::string compare_tied_weights(const StageParameters& parameters,
                                               std::int64_t round);

}  // namespace isograd
