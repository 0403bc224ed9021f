#include "checkpoint/values.h"

#include <ATen/core/Dict.h>
#include <ATen/core/List.h>
#include <ATen/core/jit_type.h>
#include <isograd/error.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/text.h"
#include "compat/generic_containers.h"

namespace isograd::checkpoint {
namespace {

using Store = c10::function_ref<void(const std::string&, const at::Tensor&)>;
using Fetch = c10::function_ref<at::Tensor(const std::string&)>;
using Values = std::vector<c10::IValue>;

/// A dict takes three levels of JSON, so this stays within what `parse_json` allows.
constexpr int kDeepestValue = 32;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

Json encode_double(double number) {
  if (std::isfinite(number)) {
    return number;
  }
  if (std::isnan(number)) {
    return {{"float", "nan"}};
  }
  return {{"float", number > 0 ? "inf" : "-inf"}};
}

Json encode_string(const std::string& string, const std::string& place) {
  Json json = string;
  try {
    static_cast<void>(json.dump());
  } catch (const Json::type_error&) {
    throw UsageError(text(place, " has a string that is not UTF-8. Put bytes in a uint8 tensor."));
  }
  return json;
}

Json encode_at(int depth, const c10::IValue& value, const std::string& place, Store store);

Json encode_items(int depth, c10::ArrayRef<c10::IValue> items, const std::string& place,
                  Store store) {
  Json json = Json::array();
  for (const c10::IValue& item : items) {
    json.push_back(encode_at(depth, item, place + "[" + std::to_string(json.size()) + "]", store));
  }
  return json;
}

Json encode_pairs(int depth, const GenericDict& dict, const std::string& place, Store store) {
  Json pairs = Json::array();
  for (const auto& pair : dict) {
    const c10::IValue& key = pair.key();
    if (!key.isString() && !key.isInt()) {
      throw UsageError(text(place, " has a key of type ", key.tagKind(),
                            ", but checkpoints take only strings and ints as keys."));
    }
    const Json name = key.isInt() ? Json(key.toInt()) : encode_string(key.toStringRef(), place);
    const std::string inner =
        key.isInt() ? place + "[" + name.dump() + "]" : place_in(place, key.toStringRef());
    pairs.push_back(Json::array({name, encode_at(depth, pair.value(), inner, store)}));
  }
  return pairs;
}

Json encode_at(int depth, const c10::IValue& value, const std::string& place, Store store) {
  if (depth > kDeepestValue) {
    throw UsageError(text(place, " is nested more than ", kDeepestValue, " deep. Flatten it."));
  }
  if (value.isNone()) {
    return nullptr;
  }
  if (value.isBool()) {
    return value.toBool();
  }
  if (value.isInt()) {
    return value.toInt();
  }
  if (value.isDouble()) {
    return encode_double(value.toDouble());
  }
  if (value.isString()) {
    return encode_string(value.toStringRef(), place);
  }
  if (value.isTensor()) {
    store(place, value.toTensor());
    return {{"tensor", place}};
  }
  if (value.isList()) {
    return encode_items(depth + 1, value.toListRef(), place, store);
  }
  if (value.isTuple()) {
    return {{"tuple", encode_items(depth + 1, value.toTupleRef().elements(), place, store)}};
  }
  if (value.isGenericDict()) {
    return {{"dict", encode_pairs(depth + 1, value.toGenericDict(), place, store)}};
  }
  throw UsageError(text(place, " is of type ", value.tagKind(),
                        ", but checkpoints take only None, bools, ints, floats, strings and "
                        "tensors, and lists, tuples and dicts of those."));
}

c10::TypePtr simple_type_of(const c10::IValue& value) {
  if (value.isTensor()) {
    return c10::TensorType::get();
  }
  const bool simple = value.isBool() || value.isInt() || value.isDouble() || value.isString();
  return simple ? value.type() : c10::TypePtr(c10::AnyType::get());
}

/// Calls such as `IValue::toIntVector` need a container that declares the type of its items.
c10::TypePtr common_type_of(const Values& values) {
  const auto alike = [&](const c10::IValue& value) {
    return simple_type_of(value)->kind() == simple_type_of(values[0])->kind();
  };
  return !values.empty() && std::ranges::all_of(values, alike) ? simple_type_of(values[0])
                                                               : c10::TypePtr(c10::AnyType::get());
}

Values decode_items(const Json& json, Fetch fetch) {
  Values items;
  for (const Json& item : array_in(json, "a tuple")) {
    items.push_back(decode(item, fetch));
  }
  return items;
}

c10::IValue decode_list(const Json& json, Fetch fetch) {
  Values items = decode_items(json, fetch);
  GenericList list(common_type_of(items));
  for (c10::IValue& item : items) {
    list.push_back(std::move(item));
  }
  return list;
}

c10::IValue decode_dict(const Json& json, Fetch fetch) {
  Values keys;
  Values items;
  for (const Json& pair : array_in(json, "a dict")) {
    keys.push_back(decode(pair.at(0), fetch));
    items.push_back(decode(pair.at(1), fetch));
    if (!keys.back().isString() && !keys.back().isInt()) {
      throw Malformed("a key is neither a string nor an int");
    }
  }
  GenericDict dict(common_type_of(keys), common_type_of(items));
  for (std::size_t index = 0; index < keys.size(); ++index) {
    dict.insert_or_assign(keys[index], items[index]);
  }
  return dict;
}

c10::IValue decode_tagged(const std::string& tag, const Json& json, Fetch fetch) {
  if (tag == "tensor") {
    return fetch(json.get<std::string>());
  }
  if (tag == "tuple") {
    return c10::ivalue::Tuple::create(decode_items(json, fetch));
  }
  if (tag == "dict") {
    return decode_dict(json, fetch);
  }
  if (tag == "float" && json == "nan") {
    return std::numeric_limits<double>::quiet_NaN();
  }
  if (tag == "float" && (json == "inf" || json == "-inf")) {
    return json == "inf" ? kInfinity : -kInfinity;
  }
  throw Malformed("a value is of an unknown kind");
}

}  // namespace

std::string place_in(const std::string& place, const std::string& name) {
  return place + "['" + name + "']";
}

Json encode(const c10::IValue& value, const std::string& place, Store store) {
  return encode_at(0, value, place, store);
}

c10::IValue decode(const Json& json, Fetch fetch) {
  if (json.is_null()) {
    return {};
  }
  if (json.is_boolean()) {
    return json.get<bool>();
  }
  if (json.is_number_integer()) {
    using Limits = std::numeric_limits<std::int64_t>;
    return integer_in(json, "an int", Limits::min(), Limits::max());
  }
  if (json.is_number_float()) {
    return json.get<double>();
  }
  if (json.is_string()) {
    return json.get<std::string>();
  }
  if (json.is_array()) {
    return decode_list(json, fetch);
  }
  if (json.size() != 1) {
    throw Malformed("a value is of an unknown kind");
  }
  return decode_tagged(json.begin().key(), json.begin().value(), fetch);
}

void check_encoded(const Json& json, const Catalog& catalog) {
  decode(json, [&](const std::string& key) {
    if (!catalog.contains(key)) {
      throw Malformed(text("it refers to the tensor ", key, ", which it does not list"));
    }
    return at::Tensor();
  });
}

const std::string* key_in(const Json& json) {
  return json.contains("tensor") ? json.at("tensor").get_ptr<const std::string*>() : nullptr;
}

}  // namespace isograd::checkpoint
