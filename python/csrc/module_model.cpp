#include "module_model.h"

#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/python_variable.h>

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

/// Lists a module's tensors as `named_parameters` and `named_buffers` would, without running
/// Python.
class Walk {
 public:
  enum class Names : std::uint8_t { Needed, Skipped };

  Walk(py::handle root, Names wanted, Repeats repeats)
      : named_(wanted == Names::Needed), repeats_(repeats) {
    if (!root.is_none()) {
      descend(root, "");
    }
  }

  /// Takes out the named tensors, under each of their names.
  void remove(const std::set<std::string>& ignored) {
    remove(ignored, tensors.parameters, names.parameters);
    remove(ignored, tensors.buffers, names.buffers);
  }

  ModelLists<at::Tensor> tensors;
  ModelLists<std::string> names;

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
    const auto collect = [&](const py::str& table, auto& found, auto& found_names) {
      for_each_item(module, table, [&](py::handle key, py::handle value) {
        if (THPVariable_Check(value.ptr())) {
          found.push_back(THPVariable_Unpack(value.ptr()));
          if (named_) {
            found_names.push_back(prefix + key.cast<std::string>());
          }
        }
      });
    };
    collect(parameters_, tensors.parameters, names.parameters);
    collect(buffers_, tensors.buffers, names.buffers);
    for_each_item(module, modules_, [&](py::handle key, py::handle child) {
      if (!child.is_none()) {
        descend(child, named_ ? prefix + key.cast<std::string>() + "." : prefix);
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

  bool named_;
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
    return walk(ignored_.empty() ? Walk::Names::Skipped : Walk::Names::Needed).tensors;
  }

  [[nodiscard]] ModelLists<std::string> names() const override {
    const py::gil_scoped_acquire gil;
    return walk(Walk::Names::Needed).names;
  }

 private:
  [[nodiscard]] Walk walk(Walk::Names names) const {
    Walk result((*module_)(), names, repeats_);
    if (!ignored_.empty()) {
      result.remove(ignored_);
    }
    return result;
  }

  std::shared_ptr<py::object> module_;
  std::set<std::string> ignored_;
  Repeats repeats_;
};

}  // namespace

std::unique_ptr<Model> model_of(py::handle module, std::set<std::string> ignored, Repeats repeats) {
  return std::make_unique<ModuleModel>(module, std::move(ignored), repeats);
}

}  // namespace isograd::python
