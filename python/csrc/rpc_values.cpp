#include "rpc_values.h"

#include <torch/csrc/autograd/python_variable.h>

#include "rpc/message.h"
#include "shared_object.h"
#include "values.h"

namespace isograd::python {
namespace {

using rpc::detail::box;
using rpc::detail::unbox;

/// Makes a `Pickle` from the bytes and attachments that `_pickling.dump` returns.
c10::IValue pickle_of(const py::tuple& parts) {
  rpc::Pickle pickle{parts[0].cast<std::string>()};
  for (const py::handle attachment : parts[1]) {
    pickle.attachments.push_back(THPVariable_Check(attachment.ptr())
                                     ? c10::IValue(THPVariable_Unpack(attachment.ptr()))
                                     : box(attachment.cast<const ReferenceHandle&>().reference));
  }
  return box(std::move(pickle));
}

struct HeldObject final : rpc::detail::Boxed {
  explicit HeldObject(py::object held) : object(share(std::move(held))) {}

  [[nodiscard]] c10::IValue portable() const override {
    const py::gil_scoped_acquire gil;
    // A bare tensor is sent as such. That is quicker than a pickle, and a C++ worker can read it.
    if (Py_TYPE(object->ptr()) == reinterpret_cast<PyTypeObject*>(THPVariableClass) &&
        pickling("can_travel")(*object).cast<bool>()) {
      return THPVariable_Unpack(object->ptr());
    }
    return pickle_of(pickling("dump_outcome")(*object));
  }

  const std::shared_ptr<py::object> object;
};

std::optional<c10::IValue> reference_in(py::handle object) {
  const py::object handle = py::getattr(object, "_reference", py::none());
  return py::isinstance<ReferenceHandle>(handle)
             ? std::optional(box(handle.cast<const ReferenceHandle&>().reference))
             : std::nullopt;
}

py::object open_capsule(const c10::IValue& value) {
  if (const auto* held = dynamic_cast<const HeldObject*>(value.toCapsule().get())) {
    return *held->object;
  }
  if (const auto* reference = unbox<rpc::ReferencePtr>(value)) {
    return py::module_::import("isograd.rpc._rref")
        .attr("RRef")
        .attr("_of")(ReferenceHandle{*reference});
  }
  const auto* pickle = unbox<rpc::Pickle>(value);
  if (pickle == nullptr) {
    rpc::detail::refuse(value, "a value that Python can hold");
  }
  py::list attachments;
  for (const c10::IValue& attachment : pickle->attachments) {
    attachments.append(to_python(attachment, open_capsule));
  }
  return pickling("load")(py::bytes(pickle->bytes), attachments);
}

}  // namespace

py::object pickling(const char* name) {
  // The module is never released, since a thread may need it at any stage of shutdown.
  static py::handle module;
  if (!module) {
    module = py::module_::import("isograd.rpc._pickling").release();
  }
  return module.attr(name);
}

c10::IValue hold(py::object object) {
  return c10::IValue::make_capsule(c10::make_intrusive<HeldObject>(std::move(object)));
}

c10::IValue pickled(py::handle object) {
  return pickle_of(pickling("dump")(object));
}

c10::IValue cpp_argument(py::handle object, const std::string& name) {
  return to_value(object, name, reference_in);
}

py::object from_rpc(const c10::IValue& value) {
  return to_python(value, open_capsule);
}

}  // namespace isograd::python
