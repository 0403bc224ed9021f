#include "job/store_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string_view>

#include "base/descriptor.h"

namespace isograd {
namespace {

/// The key under which the stores count how many of them are open. Every file starts with it.
constexpr std::string_view kCountKey("\x09\0\0\0refcount/", 13);
constexpr off_t kLargestFile = 64 << 20;

struct StoreFileSummary {
  std::size_t bytes = 0;
  /// How many of those bytes are whole records.
  std::size_t whole_bytes = 0;
  bool is_in_use = false;
};

/// Removes a key or a value from the front of `rest`, and returns it. Nothing if it is cut short.
std::optional<std::string_view> take_field(std::string_view& rest) {
  std::uint32_t length = 0;
  if (rest.size() < sizeof length) {
    return std::nullopt;
  }
  std::memcpy(&length, rest.data(), sizeof length);
  if (rest.size() - sizeof length < length) {
    return std::nullopt;
  }
  const std::string_view field = rest.substr(sizeof length, length);
  rest.remove_prefix(sizeof length + length);
  return field;
}

/// Takes the lock that writers hold too, until `file` is closed. Nothing if it is not a file store.
std::optional<StoreFileSummary> lock_and_summarize(const Descriptor& file) {
  while (::flock(file.get(), LOCK_EX) != 0 && errno == EINTR) {
  }
  struct stat status{};
  if (::fstat(file.get(), &status) != 0 || !S_ISREG(status.st_mode) ||
      status.st_size > kLargestFile) {
    return std::nullopt;
  }
  std::string contents(status.st_size, '\0');
  if (::read(file.get(), contents.data(), contents.size()) != status.st_size ||
      !(contents.empty() || contents.starts_with(kCountKey))) {
    return std::nullopt;
  }
  StoreFileSummary summary{.bytes = contents.size()};
  std::string_view rest = contents;
  while (true) {
    const bool is_count = rest.starts_with(kCountKey);
    const auto value = take_field(rest) ? take_field(rest) : std::nullopt;
    if (!value) {
      return summary;
    }
    summary.whole_bytes = contents.size() - rest.size();
    if (is_count) {
      summary.is_in_use = *value != "0" && !value->starts_with('-');
    }
  }
}

Descriptor open_for_update(const std::string& path) {
  return Descriptor(::open(path.c_str(), O_RDWR | O_CLOEXEC | O_NONBLOCK));
}

}  // namespace

bool prepare_store_file(const std::string& path) {
  const Descriptor file = open_for_update(path);
  if (!file) {
    return errno == ENOENT;
  }
  const auto summary = lock_and_summarize(file);
  return summary && (summary->whole_bytes == summary->bytes ||
                     ::ftruncate(file.get(), static_cast<off_t>(summary->whole_bytes)) == 0);
}

void remove_store_file_if_unused(const std::string& path) {
  const Descriptor file = open_for_update(path);
  if (const auto summary = file ? lock_and_summarize(file) : std::nullopt;
      summary && !summary->is_in_use) {
    ::unlink(path.c_str());
  }
}

}  // namespace isograd
