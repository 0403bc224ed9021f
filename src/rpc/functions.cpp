#include "rpc/functions.h"

#include <isograd/rpc.h>

#include <map>
#include <mutex>

#include "base/text.h"

namespace isograd::rpc {
namespace {

struct RegisteredFunction {
  std::size_t arity = 0;
  FunctionBody body;
};

struct FunctionRegistry {
  std::mutex mutex;
  /// Entries are never removed, so a reference to one stays valid without the lock.
  std::map<std::string, RegisteredFunction, std::less<>> functions;
};

/// Never destroyed: functions may run while the process exits.
FunctionRegistry& registry() {
  static auto* const instance = new FunctionRegistry;
  return *instance;
}

const RegisteredFunction& find(std::string_view name) {
  const std::scoped_lock lock(registry().mutex);
  const auto found = registry().functions.find(name);
  if (found == registry().functions.end()) {
    throw UsageError(text("No function is registered as \"", name,
                          "\". Register it on this worker before init_rpc."));
  }
  return found->second;
}

}  // namespace

void detail::define(const std::string& name, std::size_t arity, FunctionBody body) {
  const std::scoped_lock lock(registry().mutex);
  if (name.empty() || name.starts_with("isograd.")) {
    throw UsageError(text("A function cannot be registered as \"", name,
                          "\": a name must not be empty, or begin with \"isograd.\"."));
  }
  if (!registry().functions.try_emplace(name, RegisteredFunction{arity, std::move(body)}).second) {
    throw UsageError(text("A function is already registered as \"", name, "\"."));
  }
}

c10::IValue run_function(std::string_view name, Values arguments) {
  const RegisteredFunction& function = find(name);
  if (arguments.size() != function.arity) {
    throw UsageError(text("The function \"", name, "\" takes ", function.arity,
                          " arguments, but got ", arguments.size(), "."));
  }
  return function.body(std::move(arguments));
}

}  // namespace isograd::rpc
