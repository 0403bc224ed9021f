#include "sharding/fields.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/full.h>
#include <isograd/error.h>

#include <array>
#include <charconv>
#include <unordered_set>

#include "base/text.h"
#include "compat/tensor.h"

namespace isograd {
namespace {

/// The last whole number up to which float32 has them all.
constexpr std::int64_t kExactInFloat = std::int64_t{1} << 24;

[[noreturn]] void refuse(const c10::IValue& value, const std::string& name,
                         const std::string& wanted) {
  throw UsageError(
      text("The optimizer's ", name, " is ", describe(value), ", but must be ", wanted, "."));
}

c10::ArrayRef<c10::IValue> items_of(const c10::IValue& value) {
  return value.isTuple() ? value.toTupleRef().elements().asArrayRef() : value.toListRef();
}

}  // namespace

double number_of(const c10::IValue& value, const std::string& name) {
  if (value.isDouble() || value.isInt() || value.isBool()) {
    return value.toScalar().toDouble();
  }
  if (!value.isTensor() || value.toTensor().numel() != 1) {
    refuse(value, name, "a number");
  }
  return value.toTensor().item<double>();
}

std::tuple<double, double> pair_of(const c10::IValue& value, const std::string& name) {
  if ((!value.isTuple() && !value.isList()) || items_of(value).size() != 2) {
    refuse(value, name, "two numbers");
  }
  return {number_of(items_of(value)[0], name), number_of(items_of(value)[1], name)};
}

at::Tensor buffer_of(const c10::IValue& value, const std::string& name,
                     const at::Tensor& parameter) {
  if (!value.isTensor() || value.toTensor().numel() != parameter.numel()) {
    refuse(value, name, text("a tensor of ", parameter.numel(), " elements"));
  }
  return fitted(value.toTensor(), parameter);
}

at::Tensor fitted(const at::Tensor& buffer, const at::Tensor& parameter) {
  if (buffer.dtype() == parameter.dtype() && buffer.device() == parameter.device() &&
      buffer.layout() == at::kStrided && buffer.sizes() == parameter.sizes() &&
      buffer.strides() == parameter.strides()) {
    return buffer;
  }
  return at::empty_like(parameter).copy_(buffer.detach().to_dense().reshape(parameter.sizes()));
}

c10::IValue step_field(std::int64_t steps) {
  return at::full({}, steps, steps <= kExactInFloat ? at::kFloat : at::kDouble);
}

std::vector<at::Tensor> distinct(std::vector<at::Tensor> parameters) {
  std::unordered_set<TensorId> seen;
  std::erase_if(parameters,
                [&](const at::Tensor& each) { return !seen.insert(id_of(each)).second; });
  return parameters;
}

// NOLINTNEXTLINE(misc-no-recursion)
std::string describe(const c10::IValue& value) {
  if (value.isDouble()) {
    std::array<char, 32> digits{};
    return {digits.data(), std::to_chars(digits.begin(), digits.end(), value.toDouble()).ptr};
  }
  if (value.isTensor()) {
    return text("a tensor of sizes ", value.toTensor().sizes());
  }
  if (!value.isTuple() && !value.isList()) {
    return text(value);
  }
  std::string items;
  for (const c10::IValue& item : items_of(value)) {
    items += (items.empty() ? "" : ", ") + describe(item);
  }
  return "(" + items + ")";
}

}  // namespace isograd
