#pragma once

#include <isograd/error.h>

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>

namespace isograd::rpc {

[[noreturn]] inline void refuse_malformed(const std::string& what) {
  throw Error("A message is malformed: " + what + ".");
}

template <typename Trivial>
  requires std::is_trivially_copyable_v<Trivial>
void put(std::string& bytes, const Trivial& value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

inline void put_text(std::string& bytes, std::string_view text) {
  put<std::uint64_t>(bytes, text.size());
  bytes.append(text);
}

/// Reads the values that `put` and `put_text` wrote. Throws an `Error` rather than read past the
/// end.
class ByteReader {
 public:
  explicit ByteReader(std::string_view bytes) : rest_(bytes) {}

  [[nodiscard]] bool at_end() const { return rest_.empty(); }

  /// Every pattern of bits must be a valid `Trivial`.
  template <typename Trivial>
  Trivial take() {
    Trivial value{};
    const std::string_view bytes = take_bytes(sizeof value);
    std::memcpy(&value, bytes.data(), bytes.size());
    return value;
  }

  std::string_view take_text() { return take_bytes(take<std::uint64_t>()); }

 private:
  std::string_view take_bytes(std::uint64_t count) {
    if (count > rest_.size()) {
      refuse_malformed("it ends too early");
    }
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  std::string_view rest_;
};

}  // namespace isograd::rpc
