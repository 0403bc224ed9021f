#include "checkpoint/json.h"

#include <iomanip>
#include <locale>
#include <sstream>
#include <utility>

#include "base/hash.h"
#include "base/text.h"

namespace isograd::checkpoint {
namespace {

constexpr int kDeepestJson = 128;

void check_depth(std::string_view source) {
  int depth = 0;
  bool quoted = false;
  for (std::size_t at = 0; at < source.size(); ++at) {
    const char letter = source[at];
    if (letter == '"') {
      quoted = !quoted;
    } else if (quoted) {
      at += letter == '\\' ? 1 : 0;
    } else if (letter == ']' || letter == '}') {
      --depth;
    } else if ((letter == '[' || letter == '{') && ++depth > kDeepestJson) {
      throw Malformed(text("it is nested more than ", kDeepestJson, " deep"));
    }
  }
}

}  // namespace

std::string read_json_file(const Path& file) {
  const File opened = File::open(file);
  const std::int64_t size = opened.size();
  if (size > kLargestJson) {
    throw_damaged(file, text("it has ", size, " bytes, but may have ", kLargestJson));
  }
  return opened.read(0, size);
}

Json parse_json(std::string_view source) {
  check_depth(source);
  try {
    return Json::parse(source);
  } catch (const Json::parse_error& error) {
    // The parser's own message quotes the input, which may be long and need not be text.
    throw Malformed(text("it is not JSON from byte ", error.byte, " on"));
  } catch (const Json::out_of_range&) {
    throw Malformed("it has a number that is too large");
  }
}

std::int64_t integer_in(const Json& json, std::string_view what, std::int64_t low,
                        std::int64_t high) {
  const bool whole = json.is_number_unsigned()
                         ? std::in_range<std::int64_t>(json.get<std::uint64_t>())
                         : json.is_number_integer();
  if (!whole || json.get<std::int64_t>() < low || json.get<std::int64_t>() > high) {
    throw Malformed(text(what, " is not a whole number from ", low, " to ", high));
  }
  return json.get<std::int64_t>();
}

const Json::array_t& array_in(const Json& json, std::string_view what) {
  if (!json.is_array()) {
    throw Malformed(text(what, " is not an array"));
  }
  return json.get_ref<const Json::array_t&>();
}

const Json::object_t& object_in(const Json& json, std::string_view what) {
  if (!json.is_object()) {
    throw Malformed(text(what, " is not an object"));
  }
  return json.get_ref<const Json::object_t&>();
}

std::string checksum_of(std::string_view bytes) {
  std::ostringstream digits;
  // The program's locale might group the digits.
  digits.imbue(std::locale::classic());
  digits << std::hex << std::setfill('0') << std::setw(kChecksumDigits)
         << hash_of_bytes(bytes.data(), bytes.size());
  return digits.str();
}

}  // namespace isograd::checkpoint
