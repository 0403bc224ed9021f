#include "base/text.h"

#include <algorithm>
#include <array>
#include <iomanip>
#include <iostream>
#include <mutex>
#include <random>
#include <set>

namespace isograd {

std::string rank_list(std::span<const int> ranks) {
  const std::size_t shown = std::min<std::size_t>(ranks.size(), 8);
  std::string list = ranks.size() == 1 ? "rank " : "ranks ";
  for (std::size_t i = 0; i < shown; ++i) {
    if (i > 0) {
      list += i + 1 == ranks.size() ? " and " : ", ";
    }
    list += std::to_string(ranks[i]);
  }
  return shown < ranks.size() ? text(list, " and ", ranks.size() - shown, " more") : list;
}

std::string byte_size(std::int64_t bytes) {
  static constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB"};
  auto size = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; size >= 1024 && unit + 1 < kUnits.size(); ++unit) {
    size /= 1024;
  }
  return text(std::fixed, std::setprecision(unit == 0 ? 0 : 1), size, " ", kUnits.at(unit));
}

void print_line(const std::string& message) {
  std::cerr << "isograd: " + message + "\n";
}

void warn(const std::string& message) {
  static std::mutex mutex;
  static auto* const said = new std::set<std::string>;
  const std::scoped_lock lock(mutex);
  if (said->insert(message).second) {
    print_line(message);
  }
}

std::string random_token() {
  std::random_device source("/dev/urandom");
  std::string token;
  for (int i = 0; i < 4; ++i) {
    token += text(std::hex, std::setfill('0'), std::setw(8), source());
  }
  return token;
}

}  // namespace isograd
