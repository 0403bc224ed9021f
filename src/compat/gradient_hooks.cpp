#include "compat/gradient_hooks.h"

#include <memory>

namespace isograd {
namespace {

namespace autograd = torch::autograd;

struct OurHook : autograd::FunctionPreHook {};

template <typename Action>
class PreHook final : public OurHook {
 public:
  explicit PreHook(Action action) : action_(std::move(action)) {}
  autograd::variable_list operator()(const autograd::variable_list& gradients) override {
    action_(gradients);
    return gradients;
  }

 private:
  Action action_;
};

class AfterGradient final : public autograd::FunctionPostHook {
 public:
  AfterGradient(GradientListener& listener, std::size_t index)
      : listener_(listener), index_(index) {}
  autograd::variable_list operator()(const autograd::variable_list& outputs,
                                     const autograd::variable_list& /*inputs*/) override {
    listener_.after_gradient(index_);
    return outputs;
  }

 private:
  GradientListener& listener_;
  std::size_t index_;
};

template <typename Action>
std::unique_ptr<autograd::FunctionPreHook> pre_hook(Action action) {
  return std::make_unique<PreHook<Action>>(std::move(action));
}

template <typename Hook>
void erase_hook(std::vector<std::unique_ptr<Hook>>& hooks, const void* hook) {
  std::erase_if(hooks, [&](const auto& other) { return other.get() == hook; });
}

bool can_have_gradient(const at::Tensor& tensor) {
  return (tensor.is_floating_point() || tensor.is_complex()) && !tensor.is_inference();
}

/// A frozen parameter keeps the accumulator when it is unfrozen.
NodePtr accumulator_of(const at::Tensor& parameter) {
  const bool trainable = parameter.requires_grad();
  parameter.set_requires_grad(true);
  NodePtr accumulator = autograd::impl::grad_accumulator(parameter);
  parameter.set_requires_grad(trainable);
  return accumulator;
}

}  // namespace

GradientHooks::GradientHooks(const std::vector<at::Tensor>& parameters, GradientListener& listener)
    : listener_(listener), entries_(parameters.size()) {
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    entries_[index].parameter = parameters[index];
    if (!can_have_gradient(parameters[index])) {
      continue;
    }
    // The tripwire is a hook on the tensor itself, which still runs after the accumulator has been
    // replaced, and hooks the new one. It cannot do the accumulator hooks' work, because a user's
    // first register_hook removes it.
    auto tripwire = pre_hook([this, index](const autograd::variable_list&) { refresh(index); });
    entries_[index].tripwire = tripwire.get();
    refresh(index);
    // Not add_hook, which insists on being the first.
    autograd::impl::hooks(parameters[index]).push_back(std::move(tripwire));
  }
}

GradientHooks::~GradientHooks() {
  for (Entry& entry : entries_) {
    unhook(entry);
    if (entry.tripwire != nullptr) {
      // By type too: a removed tripwire's address may have gone to a user's hook.
      std::erase_if(autograd::impl::hooks(entry.parameter), [&](const auto& hook) {
        return hook.get() == entry.tripwire && dynamic_cast<const OurHook*>(hook.get()) != nullptr;
      });
    }
  }
}

void GradientHooks::refresh() {
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    refresh(index);
  }
}

void GradientHooks::follow_shapes() {
  for (const Entry& entry : entries_) {
    if (entry.accumulator && !entry.accumulator->input_metadata(0).is_same_shape(entry.parameter)) {
      entry.accumulator->clear_input_metadata();
      entry.accumulator->add_input_metadata(entry.parameter);
    }
  }
}

void GradientHooks::refresh(std::size_t index) {
  Entry& entry = entries_[index];
  if ((entry.accumulator &&
       entry.accumulator == autograd::impl::try_get_grad_accumulator(entry.parameter)) ||
      !can_have_gradient(entry.parameter)) {
    return;
  }
  unhook(entry);
  entry.accumulator = accumulator_of(entry.parameter);
  auto before = pre_hook([&listener = listener_, index](const autograd::variable_list& gradients) {
    listener.before_gradient(index, gradients[0]);
  });
  auto after = std::make_unique<AfterGradient>(listener_, index);
  entry.before = before.get();
  entry.after = after.get();
  entry.accumulator->add_pre_hook(std::move(before));
  entry.accumulator->add_post_hook(std::move(after));
}

void GradientHooks::unhook(Entry& entry) {
  if (entry.accumulator) {
    erase_hook(entry.accumulator->pre_hooks(), entry.before);
    erase_hook(entry.accumulator->post_hooks(), entry.after);
  }
}

}  // namespace isograd
