#include "values.h"

#include <isograd/error.h>
#include <torch/csrc/autograd/python_variable.h>

#include "base/text.h"

namespace isograd::python {
namespace {

/// An int beyond 64 bits, such as the state of NumPy's generator, becomes a tuple of this tag and
/// its digits.
constexpr const char* kLongInt = "isograd.int";
/// A NumPy array becomes a tuple of this tag and a tensor.
constexpr const char* kArray = "isograd.ndarray";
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
    // The item of a longdouble is a longdouble again.
    if (const py::object plain = object.attr("item")();
        !PyComplex_Check(plain.ptr()) && Py_TYPE(plain.ptr()) != Py_TYPE(raw)) {
      return convert(plain, depth + 1, other);
    }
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
    const auto has_tag = [&](const char* tag) {
      return items.size() == 2 && py::isinstance<py::str>(items[0]) && py::str(tag).equal(items[0]);
    };
    if (has_tag(kArray) && THPVariable_Check(items[1].ptr())) {
      // The empty index turns an array of no dimensions into a scalar.
      return items[1].attr("numpy")()[py::tuple()];
    }
    return has_tag(kLongInt) ? py::object(py::int_(items[1])) : py::tuple(items);
  }
  return value.isTensor()   ? py::cast(value.toTensor())
         : value.isBool()   ? py::bool_(value.toBool())
         : value.isInt()    ? py::int_(value.toInt())
         : value.isDouble() ? py::float_(value.toDouble())
         : value.isString() ? py::object(py::str(value.toStringRef()))
                            : py::none();
}
// NOLINTEND(misc-no-recursion)

std::optional<c10::IValue> from_numpy(py::handle object) {
  const py::object numpy = py::module_::import("sys").attr("modules").attr("get")("numpy");
  // A subclass of ndarray, such as a masked array, has more to it than its elements.
  if (numpy.is_none() || !(py::type::handle_of(object).is(numpy.attr("ndarray")) ||
                           py::isinstance(object, numpy.attr("generic")))) {
    return std::nullopt;
  }
  const py::object dtype = object.attr("dtype");
  if (std::string_view("?bBhHiIlLqQefdFD").find(dtype.attr("char").cast<char>()) ==
      std::string_view::npos) {
    throw UsageError(text(" has NumPy's dtype ", py::str(dtype).cast<std::string>(),
                          ", which no tensor has. Convert it with astype or tolist."));
  }
  // A dtype's name gives the native byte order. torch also needs writable, aligned memory.
  const py::object array = numpy.attr("require")(object, dtype.attr("name"), "CAW");
  const py::object tensor = py::module_::import("torch").attr("from_numpy")(array);
  return c10::ivalue::Tuple::create(kArray, tensor.cast<at::Tensor>());
}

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
