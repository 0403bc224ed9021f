#include "checkpoint/safetensors.h"

#include <isograd/error.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>

#include "base/text.h"
#include "checkpoint/json.h"

namespace isograd::checkpoint {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

constexpr std::int64_t kLengthBytes = 8;
/// The limit of the format's own library.
constexpr std::int64_t kLongestHeader = 100'000'000;
constexpr const char* kMetadataKey = "__metadata__";

SafetensorsHeader::TensorInfo parse_tensor_info(const std::string& name, const Json& json,
                                                std::int64_t data_bytes) {
  constexpr std::int64_t kLargest = std::numeric_limits<std::int64_t>::max();
  SafetensorsHeader::TensorInfo info{.tag = json.at("dtype").get<std::string>()};
  for (const Json& length : array_in(json.at("shape"), "the shape of " + name)) {
    info.shape.push_back(integer_in(length, "a length of " + name, 0, kLargest));
  }
  const Json& ends = json.at("data_offsets");
  info.offset = integer_in(ends.at(0), "the start of " + name, 0, kLargest);
  const std::int64_t end = integer_in(ends.at(1), "the end of " + name, info.offset, kLargest);
  if (end > data_bytes) {
    throw Malformed(text("it ends before the end of ", name));
  }
  info.bytes = end - info.offset;
  return info;
}

void check_filled(const SafetensorsHeader& header, std::int64_t data_bytes) {
  std::vector<std::pair<std::int64_t, std::int64_t>> extents{{data_bytes, 0}};
  for (const auto& [name, info] : header.tensors) {
    extents.emplace_back(info.offset, info.bytes);
  }
  std::ranges::sort(extents);
  std::int64_t end = 0;
  for (const auto& [offset, bytes] : extents) {
    if (offset != end) {
      throw Malformed("its tensors overlap or leave a gap");
    }
    end += bytes;
  }
}

}  // namespace

void SafetensorsHeader::lay_out() {
  std::int64_t end = 0;
  // A tensor's size is a multiple of its elements' size, so all are aligned if the sizes that are
  // divisible by the highest power of two go first.
  for (const std::int64_t alignment : {8, 4, 2, 1}) {
    for (auto& [name, info] : tensors) {
      if (std::int64_t{1} << std::countr_zero<std::uint64_t>(info.bytes | 8) == alignment) {
        info.offset = std::exchange(end, end + info.bytes);
      }
    }
  }
}

std::string SafetensorsHeader::print() const {
  if (tensors.contains(kMetadataKey)) {
    throw UsageError(text("A safetensors file cannot hold a tensor named ", kMetadataKey, "."));
  }
  Json json = {{kMetadataKey, metadata}};
  for (const auto& [name, info] : tensors) {
    json[name] = {{"dtype", info.tag},
                  {"shape", info.shape},
                  {"data_offsets", {info.offset, info.offset + info.bytes}}};
  }
  std::string bytes = std::string(kLengthBytes, '\0') + json.dump();
  bytes.resize((bytes.size() + 7) / 8 * 8, ' ');
  const std::int64_t length = std::ssize(bytes) - kLengthBytes;
  if (length > kLongestHeader) {
    throw UsageError(text(tensors.size(), " tensors need a header of ", length,
                          " bytes, but safetensors allows ", kLongestHeader, "."));
  }
  std::memcpy(bytes.data(), &length, kLengthBytes);
  return bytes;
}

bool SafetensorsHeader::is_familiar(const File& file) {
  return file.size() > kLengthBytes && file.read(kLengthBytes, 1) == "{";
}

std::string SafetensorsHeader::read(const File& file) {
  std::int64_t length = 0;
  std::memcpy(&length, file.read(0, kLengthBytes).data(), kLengthBytes);
  if (length < 0 || length > std::min(kLongestHeader, file.size() - kLengthBytes)) {
    throw_damaged(file.path(), "the length of its header is impossible");
  }
  return file.read(0, kLengthBytes + length);
}

SafetensorsHeader SafetensorsHeader::parse(const File& file, std::string_view bytes) {
  return reading(file.path(), [&] {
    const std::int64_t data_bytes = file.size() - std::ssize(bytes);
    const Json json = parse_json(bytes.substr(kLengthBytes));
    SafetensorsHeader header;
    for (const auto& [name, entry] : object_in(json, "its header")) {
      if (name != kMetadataKey) {
        header.tensors.emplace(name, parse_tensor_info(name, entry, data_bytes));
      } else if (!entry.is_null()) {
        entry.get_to(header.metadata);
      }
    }
    check_filled(header, data_bytes);
    return header;
  });
}

}  // namespace isograd::checkpoint
