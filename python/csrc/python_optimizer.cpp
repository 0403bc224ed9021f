#include "python_optimizer.h"

#include <isograd/error.h>
#include <torch/csrc/autograd/python_variable.h>

#include <optional>
#include <set>
#include <string_view>

#include "base/text.h"
#include "sharding/sharded_optimizer_impl.h"
#include "shared_object.h"
#include "values.h"

namespace isograd::python {
namespace {

/// Those that say how a step is computed belong to this process, and not to the training.
bool is_setting(std::string_view key) {
  static const std::set<std::string_view> others{"params", "param_names", "foreach",
                                                 "fused",  "capturable",  "differentiable"};
  return !others.contains(key);
}

/// A tensor is read now, because a scheduler changes it in place.
// NOLINTNEXTLINE(misc-no-recursion)
c10::IValue with_numbers(const c10::IValue& value) {
  if (value.isTensor()) {
    if (value.toTensor().numel() != 1) {
      throw UsageError("");
    }
    return value.toTensor().item<double>();
  }
  return value.isTuple() ? c10::ivalue::Tuple::create(
                               c10::fmap(value.toTupleRef().elements().vec(), with_numbers))
                         : value;
}

Optimizer::ParamGroup read_group(const py::dict& group) {
  Optimizer::ParamGroup read;
  for (const py::handle parameter : group["params"]) {
    read.parameters.push_back(parameter.cast<at::Tensor>());
  }
  for (const auto& [key, value] : group) {
    try {
      if (const auto name = py::str(key).cast<std::string>(); is_setting(name)) {
        read.settings.emplace(name, with_numbers(to_value(value, name)));
      }
    } catch (const UsageError&) {  // NOLINT(bugprone-empty-catch): it stays what it was given as.
    }
  }
  return read;
}

template <typename Interface>
class OptimizerView : public Interface {
 public:
  /// `find()` returns the optimizer, or None if it has gone.
  explicit OptimizerView(py::object find) : find_(share(std::move(find))) {}

  [[nodiscard]] std::string kind() const override {
    const py::gil_scoped_acquire gil;
    return py::type::of(optimizer()).attr("__name__").template cast<std::string>();
  }

  [[nodiscard]] std::vector<Optimizer::ParamGroup> groups() const override {
    const py::gil_scoped_acquire gil;
    std::vector<Optimizer::ParamGroup> groups;
    for (const py::handle group : optimizer().attr("param_groups")) {
      groups.push_back(read_group(group.cast<py::dict>()));
    }
    return groups;
  }

  void set_settings(std::size_t index, const Fields& settings) override {
    const py::gil_scoped_acquire gil;
    const py::dict group = optimizer().attr("param_groups")[py::int_(index)];
    for (const auto& [name, value] : settings) {
      const py::object old = group.attr("get")(name);
      if (THPVariable_Check(old.ptr()) && value.isDouble()) {
        THPVariable_Unpack(old.ptr()).detach().fill_(value.toDouble());
      } else if (is_setting(name)) {
        group[py::str(name)] = to_python(value);
      }
    }
  }

  [[nodiscard]] std::vector<Fields> states() const override {
    const py::gil_scoped_acquire gil;
    const py::dict packed = own_state_dict();
    for (const auto& [key, value] : py::dict(packed["state"])) {
      if (!py::isinstance<py::int_>(key) &&
          !(py::isinstance<py::dict>(value) && py::len(value) == 0)) {
        throw UsageError(text(kind(), " keeps state[", std::string(py::repr(key)),
                              "], which belongs to no parameter and could not be restored. Keep "
                              "that value in its param_groups."));
      }
    }
    std::vector<Fields> states;
    for (const py::handle group : packed["param_groups"]) {
      for (const py::handle index : group["params"]) {
        states.push_back(to_fields(packed["state"].attr("get")(index, py::dict()), "state"));
      }
    }
    return states;
  }

  void set_states(std::vector<Fields> states) override {
    const py::gil_scoped_acquire gil;
    const py::dict packed = own_state_dict();
    const py::dict restored;
    auto fields = states.begin();
    for (const py::handle group : packed["param_groups"]) {
      for (const py::handle index : group["params"]) {
        fields->erase(kMasterWeights);
        if (!fields->empty()) {
          restored[index] = to_dict(*fields);
        }
        ++fields;
      }
    }
    packed["state"] = restored;
    optimizer().attr("load_state_dict")(packed);
  }

 private:
  [[nodiscard]] py::dict own_state_dict() const {
    return py::module_::import("isograd._slice_guards").attr("own_state_dict")(optimizer());
  }

  [[nodiscard]] py::object optimizer() const {
    py::object found = (*find_)();
    if (found.is_none()) {
      throw UsageError("The ShardedOptimizer has been deleted. Keep it as long as it is in use.");
    }
    return found;
  }

  std::shared_ptr<py::object> find_;
};

py::object always(const py::object& object) {
  return py::cpp_function([object] { return object; });
}

class PythonLocalOptimizer final : public OptimizerView<LocalOptimizer> {
 public:
  explicit PythonLocalOptimizer(const py::object& inner)
      : OptimizerView(always(inner.attr("optimizer"))), inner_(share(inner)) {}

  void add_group(std::vector<at::Tensor> parameters) override {
    const py::gil_scoped_acquire gil;
    inner_->attr("add_group")(parameters);
  }

  void step() override {
    const py::gil_scoped_acquire gil;
    inner_->attr("step")();
  }

  [[nodiscard]] std::vector<Fields> states() const override {
    std::vector<Fields> listed = OptimizerView::states();
    return c10::fmap(positions(), [&](const std::optional<std::size_t>& position) {
      return position ? std::move(listed.at(*position)) : Fields();
    });
  }

  void set_states(std::vector<Fields> states) override {
    std::vector<Fields> listed;
    for (const ParamGroup& group : groups()) {
      listed.resize(listed.size() + group.parameters.size());
    }
    auto state = states.begin();
    for (const std::optional<std::size_t>& position : positions()) {
      if (position) {
        listed.at(*position) = std::move(*state);
      }
      ++state;
    }
    OptimizerView::set_states(std::move(listed));
    const py::gil_scoped_acquire gil;
    inner_->attr("after_load")();
  }

 private:
  /// Where the optimizer lists each slice. Its constructor may have sorted them, or left some out.
  [[nodiscard]] std::vector<std::optional<std::size_t>> positions() const {
    const py::gil_scoped_acquire gil;
    return inner_->attr("positions")().cast<std::vector<std::optional<std::size_t>>>();
  }

  std::shared_ptr<py::object> inner_;
};

}  // namespace

std::shared_ptr<Optimizer> view_of(const py::object& optimizer) {
  const py::object base = py::module_::import("torch.optim").attr("Optimizer");
  py::object found = optimizer;
  // Frameworks wrap optimizers.
  for (py::object inner;
       py::isinstance(inner = py::getattr(found, "optimizer", py::none()), base) &&
       py::hasattr(inner, "_ready_impl");) {
    found = inner;
  }
  if (py::hasattr(found, "_ready_impl")) {
    return found.attr("_ready_impl")().cast<std::shared_ptr<ShardedOptimizerImpl>>();
  }
  return std::make_shared<OptimizerView<Optimizer>>(always(found));
}

std::shared_ptr<Optimizer> outer_optimizer_of(const py::object& optimizer) {
  return std::make_shared<OptimizerView<Optimizer>>(py::weakref(optimizer));
}

std::unique_ptr<LocalOptimizer> local_optimizer_of(const py::object& inner) {
  return std::make_unique<PythonLocalOptimizer>(inner);
}

}  // namespace isograd::python
