#include "values.h"

#include <isograd/error.h>
#include <torch/csrc/autograd/python_variable.h>

#include "base/text.h"

namespace isograd::python {
namespace {

/// An int beyond 64 bits, such as the state of NumPy's generator, becomes a tuple of this tag and
/// its digits.
constexpr const char* kLongInt = "isograd.int";
/// Deeper values are taken to contain themselves.
constexpr int kDeepest = 100;

// NOLINTBEGIN(misc-no-recursion)
/// The text of a `UsageError` from here is the end of a sentence. Each caller puts its part of the
/// object's location before it.
c10::IValue convert(py::handle object, int depth, OtherToValue other) {
  PyObject* const raw = object.ptr();
  const auto item = [&](py::handle value, const auto& key) {
    try {
      return convert(value, depth + 1, other);
    } catch (const UsageError& error) {
      throw UsageError(text("[", key(), "]", error.what()));
    }
  };
  if (object.is_none()) {
    return {};
  }
  if (PyBool_Check(raw)) {
    return raw == Py_True;
  }
  if (PyLong_Check(raw)) {
    int overflow = 0;
    const std::int64_t value = PyLong_AsLongLongAndOverflow(raw, &overflow);
    return overflow == 0
               ? c10::IValue(value)
               : c10::ivalue::Tuple::create(kLongInt, py::str(object).cast<std::string>());
  }
  if (PyFloat_Check(raw)) {
    return PyFloat_AsDouble(raw);
  }
  if (PyUnicode_Check(raw)) {
    return object.cast<std::string>();
  }
  if (THPVariable_Check(raw)) {
    return THPVariable_Unpack(raw);
  }
  if (depth > kDeepest) {
    throw UsageError(" is nested too deeply, or contains itself.");
  }
  if (PyList_Check(raw) || PyTuple_Check(raw)) {
    c10::List<c10::IValue> items(c10::AnyType::get());
    for (const py::handle value : object) {
      items.push_back(item(value, [&] { return items.size(); }));
    }
    return PyList_Check(raw) ? c10::IValue(items) : c10::ivalue::Tuple::create(items.vec());
  }
  if (py::isinstance(object, py::module_::import("collections.abc").attr("Mapping"))) {
    c10::Dict<c10::IValue, c10::IValue> items(c10::AnyType::get(), c10::AnyType::get());
    for (const py::handle key : object) {
      const auto shown = [&] { return py::repr(key).cast<std::string>(); };
      const c10::IValue name = item(key, shown);
      if (!name.isString() && !name.isInt()) {
        throw UsageError(text(" has the key ", shown(), ", but keys must be strings or ints."));
      }
      items.insert(name, item(object[key], shown));
    }
    return items;
  }
  // NumPy's scalars, which schedulers pick up from their formulas.
  if (py::hasattr(object, "item") && py::getattr(object, "shape", py::none()).equal(py::tuple())) {
    return convert(object.attr("item")(), depth + 1, other);
  }
  if (std::optional<c10::IValue> value = other != nullptr ? other(object) : std::nullopt) {
    return std::move(*value);
  }
  throw UsageError(text(" is a ", Py_TYPE(raw)->tp_name,
                        ". Use None, bools, numbers, strings, tensors, lists, tuples and dicts."));
}

}  // namespace

c10::IValue to_value(py::handle object, const std::string& name, OtherToValue other) {
  try {
    return convert(object, 0, other);
  } catch (const UsageError& error) {
    throw UsageError(name + error.what());
  }
}

py::object to_python(const c10::IValue& value, CapsuleToPython capsule) {
  if (value.isCapsule() && capsule != nullptr) {
    return capsule(value);
  }
  if (value.isGenericDict()) {
    py::dict items;
    for (const auto& item : value.toGenericDict()) {
      items[to_python(item.key())] = to_python(item.value(), capsule);
    }
    return items;
  }
  if (value.isList() || value.isTuple()) {
    py::list items;
    for (const c10::IValue& item :
         value.isList() ? value.toListRef() : value.toTupleRef().elements().asArrayRef()) {
      items.append(to_python(item, capsule));
    }
    if (value.isList()) {
      return items;
    }
    const bool is_int = items.size() == 2 && py::str(kLongInt).equal(items[0]);
    return is_int ? py::object(py::int_(items[1])) : py::tuple(items);
  }
  return value.isTensor()   ? py::cast(value.toTensor())
         : value.isBool()   ? py::bool_(value.toBool())
         : value.isInt()    ? py::int_(value.toInt())
         : value.isDouble() ? py::float_(value.toDouble())
         : value.isString() ? py::object(py::str(value.toStringRef()))
                            : py::none();
}
// NOLINTEND(misc-no-recursion)

Fields to_fields(py::handle mapping, const std::string& name) {
  Fields fields;
  for (const py::handle key : mapping) {
    const auto field = py::str(key).cast<std::string>();
    fields[field] = to_value(mapping[key], text(name, "['", field, "']"));
  }
  return fields;
}

py::dict to_dict(const Fields& fields) {
  py::dict items;
  for (const auto& [name, value] : fields) {
    items[py::str(name)] = to_python(value);
  }
  return items;
}

}  // namespace isograd::python
