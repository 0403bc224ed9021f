#pragma once

#include <cstdint>
#include <locale>
#include <span>
#include <sstream>
#include <string>

namespace isograd {

/// Streams the parts into one string, whatever the program's locale: some results are parsed.
template <typename... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  stream.imbue(std::locale::classic());
  (stream << ... << parts);
  return stream.str();
}

/// "rank 1", "ranks 1 and 2" or "ranks 1, 2, 3, 4, 5, 6, 7, 8 and 90 more".
std::string rank_list(std::span<const int> ranks);

/// "512 B" or "1.5 GiB".
std::string byte_size(std::int64_t bytes);

/// Writes one line to stderr. Thread-safe.
void print_line(const std::string& message);
/// As `print_line`, unless this process has warned of it before.
void warn(const std::string& message);

/// 32 hexadecimal digits from the system's random source.
std::string random_token();

}  // namespace isograd
