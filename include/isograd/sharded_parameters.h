#pragma once

#include <isograd/group.h>

#include <functional>
#include <optional>
#include <tuple>
#include <type_traits>
#include <vector>

namespace torch::nn {
class Module;
}  // namespace torch::nn

namespace isograd {

/// Collective. Gives the parameters of `module` rank 0's values, and shards them now, so that a
/// model can be built a module at a time with no rank holding all of it. The module must then be
/// listed in `DataParallelOptions::shard_parameters`.
void shard_parameters(const torch::nn::Module& module, const Group& group);

namespace detail {

using Outputs = std::vector<at::Tensor*>;

void run_gathered(const torch::nn::Module& module, const std::function<Outputs()>& action);

template <typename Value>
void find_outputs(Value& value, Outputs& outputs) {
  if constexpr (std::is_same_v<Value, at::Tensor>) {
    outputs.push_back(&value);
  } else if constexpr (requires { value.begin(); }) {
    for (auto& item : value) {
      find_outputs(item, outputs);
    }
  } else if constexpr (requires { value.has_value(); }) {
    if (value.has_value()) {
      find_outputs(*value, outputs);
    }
  } else if constexpr (requires { std::tuple_size<Value>::value; }) {
    std::apply([&](auto&... items) { (find_outputs(items, outputs), ...); }, value);
  }
}

}  // namespace detail

/// Returns `action()`, which runs with the sharded parameters of `module` whole: those of a listed
/// module, or all that any other one has. Changes to them are kept, and must be the same on all
/// ranks. Collective, unless the module has no sharded parameters.
///
/// Call a listed module through this. Backward gathers the parameters again when it reaches a
/// result, which may be a tensor, or an optional, tuple or container of results.
template <typename Action>
auto gathered(const torch::nn::Module& module, Action&& action) {
  using Result = std::decay_t<std::invoke_result_t<Action>>;
  if constexpr (std::is_void_v<Result>) {
    detail::run_gathered(module, [&] {
      action();
      return detail::Outputs();
    });
  } else {
    std::optional<Result> result;
    detail::run_gathered(module, [&] {
      detail::Outputs outputs;
      detail::find_outputs(result.emplace(action()), outputs);
      return outputs;
    });
    return Result(*std::move(result));
  }
}

}  // namespace isograd
