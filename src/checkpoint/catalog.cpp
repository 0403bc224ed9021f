#include "checkpoint/catalog.h"

#include <c10/util/ArrayRef.h>

#include <algorithm>
#include <array>

#include "base/text.h"

namespace isograd::checkpoint {
namespace {

using Type = at::ScalarType;

constexpr auto kDtypes = std::to_array<Dtype>({
    {Type::Bool, "bool", "BOOL"},
    {Type::Byte, "uint8", "U8"},
    {Type::UInt16, "uint16", "U16"},
    {Type::UInt32, "uint32", "U32"},
    {Type::UInt64, "uint64", "U64"},
    {Type::Char, "int8", "I8"},
    {Type::Short, "int16", "I16"},
    {Type::Int, "int32", "I32"},
    {Type::Long, "int64", "I64"},
    {Type::Float8_e4m3fn, "float8_e4m3fn", "F8_E4M3"},
    {Type::Float8_e4m3fnuz, "float8_e4m3fnuz", "F8_E4M3FNUZ"},
    {Type::Float8_e5m2, "float8_e5m2", "F8_E5M2"},
    {Type::Float8_e5m2fnuz, "float8_e5m2fnuz", "F8_E5M2FNUZ"},
    {Type::Float8_e8m0fnu, "float8_e8m0fnu", "F8_E8M0"},
    {Type::BFloat16, "bfloat16", "BF16"},
    {Type::Half, "float16", "F16"},
    {Type::Float, "float32", "F32"},
    {Type::Double, "float64", "F64"},
    {Type::ComplexHalf, "complex32", ""},
    {Type::ComplexFloat, "complex64", "C64"},
    {Type::ComplexDouble, "complex128", ""},
});

StoredTensor parse_stored(const std::string& key, const Json& json, int parts) {
  const Dtype* dtype = dtype_named(json.at("dtype").get<std::string>());
  if (dtype == nullptr) {
    throw Malformed(text("the dtype of ", key, " is unknown"));
  }
  StoredTensor stored = tensor_with_shape(key, *dtype, json.at("shape"));
  ShardSpec& spec = stored.spec;
  spec.first =
      static_cast<int>(integer_in(json.at("first"), "the first part of " + key, 0, parts - 1));
  const std::int64_t left = parts - spec.first;
  const std::int64_t least = std::max<std::int64_t>((spec.count + left - 1) / left, 1);
  spec.shard_size = integer_in(json.at("share"), "the share of " + key, least, kMostBytes);
  return stored;
}

}  // namespace

const Dtype* dtype_of(at::ScalarType type) {
  const auto found = std::ranges::find(kDtypes, type, &Dtype::type);
  return found == kDtypes.end() ? nullptr : &*found;
}

const Dtype* dtype_named(std::string_view name) {
  const auto found = std::ranges::find(kDtypes, name, &Dtype::name);
  return found == kDtypes.end() ? nullptr : &*found;
}

const Dtype* dtype_tagged(std::string_view tag) {
  const auto found = std::ranges::find(kDtypes, tag, &Dtype::tag);
  return tag.empty() || found == kDtypes.end() ? nullptr : &*found;
}

std::string StoredTensor::describe() const {
  return text(c10::IntArrayRef(shape), " ", dtype->name);
}

ShardSpec whole_on(int rank, std::int64_t count) {
  return {.count = count, .shard_size = std::max<std::int64_t>(count, 1), .first = rank};
}

StoredTensor tensor_with_shape(const std::string& key, const Dtype& dtype, const Json& shape) {
  StoredTensor stored{.dtype = &dtype, .spec = {.count = 1}};
  // Counts a zero as one, because the strides of an empty tensor must not overflow either.
  std::int64_t room = kMostBytes / stored.item_bytes();
  for (const Json& length : array_in(shape, "the shape of " + key)) {
    stored.shape.push_back(integer_in(length, "a length of " + key, 0, room));
    room /= std::max<std::int64_t>(stored.shape.back(), 1);
    stored.spec.count *= stored.shape.back();
  }
  return stored;
}

Json print_catalog(const Catalog& catalog) {
  Json json = Json::object();
  for (const auto& [key, stored] : catalog) {
    if (stored.slices > 0) {
      continue;
    }
    json[key] = {{"dtype", stored.dtype->name},
                 {"shape", stored.shape},
                 {"first", stored.spec.first},
                 {"share", stored.spec.shard_size}};
  }
  return json;
}

Catalog parse_catalog(const Json& json, int parts, std::int64_t bytes) {
  Catalog catalog;
  for (const auto& [key, entry] : object_in(json, "the list of tensors")) {
    bytes -= catalog.emplace(key, parse_stored(key, entry, parts)).first->second.bytes();
    if (bytes < 0) {
      throw Malformed(text("there is no room for ", key, " in the parts"));
    }
  }
  return catalog;
}

}  // namespace isograd::checkpoint
