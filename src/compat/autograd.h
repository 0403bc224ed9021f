#pragma once

// What isograd needs of the autograd engine. A task is one run of the engine: a call of
// `backward()`, or a run nested in one of its nodes, as reentrant checkpointing makes.

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

namespace isograd {

/// A `shared_ptr` up to LibTorch 2.12, and an `intrusive_ptr` from 2.13.
using NodePtr = decltype(torch::autograd::impl::grad_accumulator(std::declval<at::Tensor>()));

template <typename Derived, typename... Arguments>
NodePtr make_node(Arguments&&... arguments) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Derived>) {
    return c10::make_intrusive<Derived>(std::forward<Arguments>(arguments)...);
  } else {
    return std::make_shared<Derived>(std::forward<Arguments>(arguments)...);
  }
}

inline constexpr int kNoTask = -1;

/// The id of the task that this thread is running, or `kNoTask`.
int current_task();
/// Runs `callback` when the current task has succeeded. If the task throws, autograd destroys the
/// callback without running it.
void at_end_of_task(std::function<void()> callback);
/// Call it from a callback of `at_end_of_task`. In a nested task, has `action` run in the enclosing
/// task, after the node that started the nested one, and returns true. Returns false in the
/// outermost task.
bool defer_to_enclosing_task(std::function<void()> action);

/// Each node gets the next number of the thread that makes it, and a task runs its nodes from the
/// highest number down.
std::uint64_t next_node_number();
/// The number of the tensor's `grad_fn`, if it has one.
std::optional<std::uint64_t> node_number_of(const at::Tensor& tensor);

/// Calls `action` before each run of the `grad_fn` that `tensor` has now.
void before_node(const at::Tensor& tensor, std::function<void()> action);
/// As `before_node`, but only in a pass that accumulates into every leaf: not in `autograd::grad`
/// or in `backward(inputs=...)`.
void when_backward_reaches(const at::Tensor& tensor, std::function<void()> action);
/// The actions that `when_backward_reaches` has put on `node`. A pass that captures gradients and
/// accumulates them itself must run these, because autograd will not.
std::vector<std::function<void()>> actions_at(torch::autograd::Node& node);

}  // namespace isograd
