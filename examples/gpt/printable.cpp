#include "printable.h"

#include <array>
#include <bit>
#include <cstddef>

namespace gpt {
namespace {

/// The length of the printable character that `bytes` starts with, or 0.
std::size_t printable_prefix(std::string_view bytes) {
  const auto lead = static_cast<unsigned char>(bytes.front());
  const auto length = static_cast<std::size_t>(std::countl_one(lead));
  if (length == 0) {
    return (lead >= ' ' && lead <= '~') || lead == '\n' || lead == '\t' ? 1 : 0;
  }
  if (length == 1 || length > 4 || length > bytes.size()) {
    return 0;
  }
  char32_t code = lead & (0x7FU >> length);
  for (const char next : bytes.substr(1, length - 1)) {
    const auto byte = static_cast<unsigned char>(next);
    if (std::countl_one(byte) != 1) {
      return 0;
    }
    code = (code << 6U) | (byte & 0x3FU);
  }
  // Smaller codes are overlong forms or, from 0x80 to 0x9F, control characters.
  constexpr std::array<char32_t, 3> kSmallest{0xA0, 0x800, 0x10000};
  const bool surrogate = code >= 0xD800 && code <= 0xDFFF;
  return code >= kSmallest.at(length - 2) && code <= 0x10FFFF && !surrogate ? length : 0;
}

}  // namespace

std::string printable(std::string_view bytes) {
  std::string result;
  while (!bytes.empty()) {
    const std::size_t length = printable_prefix(bytes);
    result += bytes.substr(0, length);
    bytes.remove_prefix(length == 0 ? 1 : length);
  }
  return result;
}

}  // namespace gpt
