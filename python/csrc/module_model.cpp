#include "module_model.h"

#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>

#include "compat/tensor.h"
#include "shared_object.h"

namespace isograd::python {
namespace {

/// Calls `visit` with each key and value of one of a module's tables.
template <typename Visit>
void for_each_item(py::handle module, const py::str& table, Visit visit) {
  const py::object items = module.attr(table);
  if (PyDict_Check(items.ptr())) {
    for (const auto& [key, value] : py::reinterpret_borrow<py::dict>(items)) {
      visit(key, value);
    }
    return;
  }
  // TorchScript modules have tables of their own.
  for (const py::handle item : items.attr("items")()) {
    const auto pair = py::reinterpret_borrow<py::tuple>(item);
    visit(pair[0], pair[1]);
  }
}

/// Whether it is a frozen tensor subclass that keeps its values in inner tensors, such as a
/// quantised weight. It has neither memory nor a gradient, so the reducer has no use for it.
bool is_frozen_wrapper(py::handle value) {
  const at::Tensor& tensor = THPVariable_Unpack(value.ptr());
  return is_python_subclass(tensor) && !tensor.requires_grad() &&
         py::hasattr(value, "__tensor_flatten__");
}

/// The place in which a parameter was found. It keeps neither the module nor the tensor alive.
struct ParameterSlot {
  std::shared_ptr<py::object> module;
  std::string key;
  std::string name;
  WeakTensor tensor;

  /// Whether the module still exists, and has no parameter under the key.
  [[nodiscard]] bool is_vacant() const {
    const py::object owner = (*module)();
    bool vacant = !owner.is_none();
    if (vacant) {
      for_each_item(owner, py::str("_parameters"), [&](py::handle each, py::handle value) {
        vacant = vacant && (value.is_none() || each.cast<std::string>() != key);
      });
    }
    return vacant;
  }
};

/// Lists a module's tensors as `named_parameters` and `named_buffers` would, without running
/// Python.
class Walk {
 public:
  /// What to find besides the tensors. Each includes those before it.
  enum class Detail : std::uint8_t { None, Names, Slots };

  Walk(py::handle root, Detail detail, Repeats repeats) : detail_(detail), repeats_(repeats) {
    if (!root.is_none()) {
      descend(root, "");
    }
  }

  /// Puts back the trainable parameters of an earlier walk that were taken out of their modules and
  /// not replaced. They may still get gradients: a hook can swap a parameter for a tensor computed
  /// from it, as torch's tensor parallel does under DDP. Needs `Detail::Slots`.
  void keep_removed(const std::vector<ParameterSlot>& earlier) {
    ska::flat_hash_set<TensorId> present;
    for (const at::Tensor& parameter : tensors.parameters) {
      present.insert(id_of(parameter));
    }
    for (std::ptrdiff_t i = 0; i < std::ssize(earlier); ++i) {
      const ParameterSlot& slot = earlier[i];
      const at::Tensor tensor = slot.tensor.lock();
      if (tensor.defined() && tensor.requires_grad() && present.count(id_of(tensor)) == 0 &&
          slot.is_vacant()) {
        // In its old position, the reducer sees no change.
        const std::ptrdiff_t position = std::min(i, std::ssize(slots));
        tensors.parameters.insert(tensors.parameters.begin() + position, tensor);
        names.parameters.insert(names.parameters.begin() + position, slot.name);
        slots.insert(slots.begin() + position, slot);
      }
    }
  }

  /// Takes out the named tensors, under each of their names.
  void remove(const std::set<std::string>& ignored) {
    remove(ignored, tensors.parameters, names.parameters);
    remove(ignored, tensors.buffers, names.buffers);
  }

  ModelLists<at::Tensor> tensors;
  ModelLists<std::string> names;
  std::vector<ParameterSlot> slots;

 private:
  static void remove(const std::set<std::string>& ignored, std::vector<at::Tensor>& tensors,
                     std::vector<std::string>& names) {
    std::set<TensorId> unwanted;
    for (std::size_t i = 0; i < names.size(); ++i) {
      if (ignored.contains(names[i])) {
        unwanted.insert(id_of(tensors[i]));
      }
    }
    const auto all_tensors = std::exchange(tensors, {});
    const auto all_names = std::exchange(names, {});
    for (std::size_t i = 0; i < all_names.size(); ++i) {
      if (!unwanted.contains(id_of(all_tensors[i]))) {
        tensors.push_back(all_tensors[i]);
        names.push_back(all_names[i]);
      }
    }
  }

  // NOLINTBEGIN(misc-no-recursion)
  void descend(py::handle module, const std::string& prefix) {
    if (!seen_.insert(module.ptr()).second) {
      return;
    }
    const bool named = detail_ != Detail::None;
    const auto collect = [&](const py::str& table, auto& found, auto& found_names) {
      for_each_item(module, table, [&](py::handle key, py::handle value) {
        if (!THPVariable_Check(value.ptr()) || is_frozen_wrapper(value)) {
          return;
        }
        found.push_back(THPVariable_Unpack(value.ptr()));
        if (named) {
          found_names.push_back(prefix + key.cast<std::string>());
        }
        if (detail_ == Detail::Slots && table.is(parameters_)) {
          slots.push_back({share(py::weakref(module)), key.cast<std::string>(), found_names.back(),
                           WeakTensor(found.back())});
        }
      });
    };
    collect(parameters_, tensors.parameters, names.parameters);
    collect(buffers_, tensors.buffers, names.buffers);
    for_each_item(module, modules_, [&](py::handle key, py::handle child) {
      if (!child.is_none()) {
        descend(child, named ? prefix + key.cast<std::string>() + "." : prefix);
      }
    });
    if (repeats_ == Repeats::Listed) {
      seen_.erase(module.ptr());
    }
  }
  // NOLINTEND(misc-no-recursion)

  static py::str interned(const char* name) {
    return py::reinterpret_steal<py::str>(PyUnicode_InternFromString(name));
  }

  Detail detail_;
  Repeats repeats_;
  py::str parameters_ = interned("_parameters");
  py::str buffers_ = interned("_buffers");
  py::str modules_ = interned("_modules");
  ska::flat_hash_set<PyObject*> seen_;
};

class ModuleModel final : public Model {
 public:
  ModuleModel(py::handle module, std::set<std::string> ignored, Repeats repeats)
      : module_(share(py::weakref(module))), ignored_(std::move(ignored)), repeats_(repeats) {}

  [[nodiscard]] ModelLists<at::Tensor> tensors() const override {
    const py::gil_scoped_acquire gil;
    return walk(ignored_.empty() ? Walk::Detail::None : Walk::Detail::Names).tensors;
  }

  [[nodiscard]] ModelLists<std::string> names() const override {
    const py::gil_scoped_acquire gil;
    return walk(Walk::Detail::Names).names;
  }

  [[nodiscard]] std::set<std::string> non_persistent_buffers() const override {
    const py::gil_scoped_acquire gil;
    const py::object root = (*module_)();
    std::set<std::string> names;
    if (root.is_none()) {
      return names;
    }
    for (const py::handle item : root.attr("named_modules")(py::arg("remove_duplicate") = false)) {
      const auto [path, module] = item.cast<std::pair<std::string, py::object>>();
      for (const py::handle key : py::getattr(module, "_non_persistent_buffers_set", py::tuple())) {
        names.insert(path + (path.empty() ? "" : ".") + key.cast<std::string>());
      }
    }
    return names;
  }

 private:
  [[nodiscard]] Walk walk(Walk::Detail detail) const {
    Walk result((*module_)(), detail, repeats_);
    if (!std::ranges::equal(slots_, result.tensors.parameters,
                            [](const ParameterSlot& slot, const at::Tensor& parameter) {
                              return slot.tensor.refers_to(parameter);
                            })) {
      result = Walk((*module_)(), Walk::Detail::Slots, repeats_);
      result.keep_removed(slots_);
      slots_ = std::move(result.slots);
    }
    if (!ignored_.empty()) {
      result.remove(ignored_);
    }
    return result;
  }

  std::shared_ptr<py::object> module_;
  std::set<std::string> ignored_;
  Repeats repeats_;
  /// The parameters of the last walk, with the ignored ones.
  mutable std::vector<ParameterSlot> slots_;
};

}  // namespace

std::unique_ptr<Model> model_of(py::handle module, std::set<std::string> ignored, Repeats repeats) {
  return std::make_unique<ModuleModel>(module, std::move(ignored), repeats);
}

py::list tensors_left_on(py::handle module, const py::set& skipped_attributes) {
  const py::str attributes_key("__dict__");
  const py::str children_key("_modules");
  // Not `isinstance`, which runs Python for every object that is no tensor.
  const auto is_tensor = [](py::handle value) {
    return PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(THPVariableClass)) != 0;
  };
  py::list tensors;
  const auto add_if_tensor = [&](py::handle value) {
    if (is_tensor(value)) {
      tensors.append(value);
    }
  };
  ska::flat_hash_set<PyObject*> seen{module.ptr()};
  for (std::vector pending{py::reinterpret_borrow<py::object>(module)}; !pending.empty();) {
    const py::object each = std::move(pending.back());
    pending.pop_back();
    for (const auto& [name, value] : py::dict(each.attr(attributes_key))) {
      if (PyDict_Check(value.ptr())) {
        if (PyDict_GET_SIZE(value.ptr()) > 0 && !skipped_attributes.contains(name)) {
          for (const auto& [key, item] : py::reinterpret_borrow<py::dict>(value)) {
            add_if_tensor(item);
          }
        }
      } else if (PyList_Check(value.ptr()) || PyTuple_Check(value.ptr())) {
        for (const py::handle item : value) {
          add_if_tensor(item);
        }
      } else {
        add_if_tensor(value);
      }
    }
    for_each_item(each, children_key, [&](py::handle /*name*/, py::handle child) {
      if (!child.is_none() && seen.insert(child.ptr()).second) {
        pending.push_back(py::reinterpret_borrow<py::object>(child));
      }
    });
  }
  return tensors;
}

}  // namespace isograd::python
