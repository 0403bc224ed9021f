#pragma once

// What the readers of manifests and of headers share. They trust nothing that they read.

#include <nlohmann/json.hpp>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

#include "checkpoint/files.h"

namespace isograd::checkpoint {

using Json = nlohmann::json;

/// Why a file's contents cannot be right, as a clause. `reading` adds the file's name.
class Malformed : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <typename Action>
auto reading(const Path& file, const Action& action) {
  try {
    return action();
  } catch (const Malformed& error) {
    throw_damaged(file, error.what());
  } catch (const Json::exception& error) {
    throw_damaged(file, error.what());
  }
}

/// The most bytes of JSON that a manifest, or a rank's state, may have.
inline constexpr std::int64_t kLargestJson = std::int64_t{64} << 20;

/// The text of a file of at most that size.
std::string read_json_file(const Path& file);

/// Refuses deep nesting, so that the result can be walked and copied recursively.
Json parse_json(std::string_view source);

/// These throw `Malformed`, which names `what`, for JSON of another type or out of range.
std::int64_t integer_in(const Json& json, std::string_view what, std::int64_t low,
                        std::int64_t high);
const Json::array_t& array_in(const Json& json, std::string_view what);
const Json::object_t& object_in(const Json& json, std::string_view what);

inline constexpr std::size_t kChecksumDigits = 16;
/// The 64-bit XXH3 hash in hexadecimal.
std::string checksum_of(std::string_view bytes);

}  // namespace isograd::checkpoint
