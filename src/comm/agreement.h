#pragma once

// How ranks come to one verdict on a text or a failure.

#include <c10/util/FunctionRef.h>

#include <string>
#include <vector>

#include "comm/communicator.h"

namespace isograd {

/// Collective. Returns the `value` of `root`, which may be any bytes.
std::string broadcast_text(const CallScope& scope, const std::string& value, int root);

/// Collective. Returns the `value` of the lowest rank whose value is not empty, if there is one.
std::string first_text(const CallScope& scope, const std::string& value);

/// Collective. Runs `action`, and throws on all ranks if it throws on any. The others' error says
/// that the rank could not do `what`.
void all_or_none(Communicator& comm, const char* what, c10::function_ref<void()> action);

/// Collective. Fails the job unless all ranks pass rank 0's lines, with an error that shows the
/// first line that differs and ends with `remedy`.
void require_equal(const CallScope& scope, const std::vector<std::string>& lines,
                   const char* remedy, const char* subject = "The model");

}  // namespace isograd
