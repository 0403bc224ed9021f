#include "sharding/unit_source.h"

#include <c10/core/GradMode.h>

#include <algorithm>

#include "compat/autograd.h"
#include "compat/storage.h"
#include "compat/transforms.h"

namespace isograd {

const UnitMember* UnitMember::of(const at::Tensor& parameter) {
  return dynamic_cast<const UnitMember*>(storage_owner(parameter));
}

void UnitSource::watch_outputs(const Visit& visit, std::span<const at::Tensor> outputs,
                               Rethrow rethrow) {
  const auto watch = [&](const at::Tensor& tensor) {
    if (const auto node = node_number_of(tensor); node && *node >= visit.first_node) {
      before_node(tensor, [self = shared_from_this(), visit, rethrow, number = *node] {
        in_hook(rethrow, [&] { self->on_backward_reaches(visit, number); });
      });
    }
  };
  for (const at::Tensor& output : outputs) {
    for (const at::Tensor& layer :
         output.defined() ? layers_of(output) : std::vector<at::Tensor>()) {
      watch(layer);
      // A later in-place change takes a view's own node out of the graph.
      if (layer.is_view()) {
        watch(at::Tensor(layer._base()));
      }
    }
  }
}

void UnitSource::end_backward_uses(c10::function_ref<bool(const BackwardUse&)> ends) {
  const std::scoped_lock lock(mutex_);
  for (const BackwardUse& each : std::exchange(backward_uses_, {})) {
    ends(each) ? reshard(each.visit.unit) : backward_uses_.push_back(each);
  }
}

void UnitSource::on_backward_reaches(const Visit& visit, std::uint64_t node) {
  const std::scoped_lock lock(mutex_);
  const TransformsOff plain;
  const int task = current_task();
  if (std::ranges::any_of(backward_uses_, [&](const BackwardUse& other) {
        return other.task == task && other.visit.unit == visit.unit &&
               other.visit.first_node == visit.first_node;
      })) {
    return;
  }
  if (std::exchange(watched_task_, task) != task) {
    // In a deleter, because autograd destroys the callback without running it if the task throws.
    const std::shared_ptr<void> end(nullptr, [self = shared_from_this(), task](void*) {
      self->end_backward_uses(
          [&](const BackwardUse& each) { return each.task == task && !each.creates_graph; });
    });
    at_end_of_task([end = end]() mutable { end.reset(); });
  }
  // Autograd runs a task's nodes from the newest to the oldest, so it is done with later visits.
  const auto is_passed = [&](const BackwardUse& each) {
    return each.task == task && each.visit.first_node > node && !each.creates_graph;
  };
  end_backward_uses(
      [&](const BackwardUse& each) { return is_passed(each) && each.visit.unit != visit.unit; });
  const bool creates_graph = c10::GradMode::is_enabled();
  unshard_for_backward(visit);
  end_backward_uses(is_passed);
  backward_uses_.push_back({visit, task, creates_graph});
}

}  // namespace isograd
