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

/// Collective. For sharding level 3 (ZeRO stage 3). Gives the parameters of `module` rank 0's
/// values and shards them at once, so that a model can be built a module at a time with no rank
/// holding all of it. The module must later be listed in `DataParallelOptions::shard_parameters`.
void shard_parameters(const torch::nn::Module& module, const Group& group);

namespace detail {

using Outputs = std::vector<at::Tensor*>;

void run_gathered(const torch::nn::Module& module, const std::function<Outputs()>& action);
void edit_gathered(const torch::nn::Module& module, const std::function<void()>& action);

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

/// Gathers the sharded parameters of `module`, runs `action`, shards them again, and returns the
/// action's result. For a module in `DataParallelOptions::shard_parameters` it gathers the
/// parameters that are sharded with that module, and for any other module all that it contains.
/// Changes to them are kept, and a `UsageError` follows if they differ between ranks. Collective,
/// unless the module has no sharded parameters or they are gathered already.
///
/// Run the forward pass of every module in `shard_parameters` through this. Backward gathers the
/// parameters again when it reaches the result, which may be a tensor, or an optional, tuple or
/// container of results. With gradients enabled, an exception from an action that has a result
/// aborts the step on all ranks.
///
/// With `DataParallelOptions::param_dtype`, an action that has a result sees the parameters in that
/// dtype. An action without one sees them in their own, as does any call inside it.
template <typename Action>
auto gathered(const torch::nn::Module& module, Action&& action) {
  using Result = std::decay_t<std::invoke_result_t<Action>>;
  if constexpr (std::is_void_v<Result>) {
    detail::edit_gathered(module, [&] { action(); });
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
