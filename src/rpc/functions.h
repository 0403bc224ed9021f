#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "rpc/message.h"

namespace isograd::rpc {

/// A function that can be called remotely. If it returns a future, the call is answered with that
/// future's result.
using FunctionBody = std::function<c10::IValue(Values)>;

/// Runs a function that this process has registered. Throws a `UsageError` if there is none of that
/// name and number of arguments. Thread-safe.
c10::IValue run_function(std::string_view name, Values arguments);

}  // namespace isograd::rpc
