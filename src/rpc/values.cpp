#include <isograd/detail/rpc_values.h>
#include <isograd/error.h>

#include "base/text.h"
#include "rpc/message.h"

namespace isograd::rpc::detail {
namespace {

/// The type of a boxed object.
std::string content_of(const torch::CustomClassHolder& holder) {
  const std::string type = c10::demangle(typeid(holder).name());
  const std::size_t open = type.find('<');
  return open == std::string::npos ? type : type.substr(open + 1, type.rfind('>') - open - 1);
}

std::string describe(const c10::IValue& value) {
  if (value.isNone() || value.isBool() || value.isInt() || value.isDouble()) {
    return text(value);
  }
  if (value.isList() || value.isTuple()) {
    return text("a list of ",
                value.isList() ? value.toListRef().size() : value.toTupleRef().size());
  }
  return value.isString()                        ? "a string"
         : value.isTensor()                      ? "a tensor"
         : unbox<ReferencePtr>(value) != nullptr ? "an RRef"
         : unbox<Pickle>(value) != nullptr       ? "a Python object"
         : value.isCapsule()                     ? content_of(*value.toCapsule())
                                                 : "a " + value.tagKind();
}

}  // namespace

c10::IValue Boxed::portable() const {
  throw UsageError(text("A ", content_of(*this),
                        " cannot travel to another worker. Pass an RRef to it instead."));
}

void refuse(const c10::IValue& value, const std::string& wanted) {
  throw UsageError(text("A remote call needs ", wanted, ", but got ", describe(value), "."));
}

c10::ArrayRef<c10::IValue> items_of(const c10::IValue& value, std::optional<std::size_t> count) {
  if (!value.isList() && !value.isTuple()) {
    refuse(value, "a list");
  }
  const auto items =
      value.isList() ? value.toListRef() : value.toTupleRef().elements().asArrayRef();
  if (count && items.size() != *count) {
    refuse(value, text("a list of ", *count));
  }
  return items;
}

}  // namespace isograd::rpc::detail
