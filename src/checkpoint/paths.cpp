#include "checkpoint/paths.h"

#include <isograd/error.h>
#include <pwd.h>
#include <unistd.h>

#include <cstdlib>
#include <optional>
#include <vector>

#include "base/text.h"

namespace isograd::checkpoint {
namespace {

constexpr std::size_t kAccountBytes = std::size_t{1} << 16;

/// An empty `user` is the one who runs this process.
std::optional<std::string> home_of(const std::string& user) {
  const char* variable = std::getenv("HOME");  // NOLINT(concurrency-mt-unsafe)
  if (user.empty() && variable != nullptr && *variable != '\0') {
    return variable;
  }
  passwd account{};
  passwd* found = nullptr;
  std::vector<char> strings(kAccountBytes);
  if (user.empty()) {
    ::getpwuid_r(::getuid(), &account, strings.data(), strings.size(), &found);
  } else {
    ::getpwnam_r(user.c_str(), &account, strings.data(), strings.size(), &found);
  }
  return found != nullptr ? std::optional<std::string>(account.pw_dir) : std::nullopt;
}

}  // namespace

Path local_path(const Path& path) {
  const std::string& whole = path.native();
  const std::string first = whole.substr(0, whole.find('/'));
  const std::string rest = whole.substr(first.size());
  // One slash is enough, because Python's pathlib turns "s3://bucket" into "s3:/bucket".
  if (first.ends_with(':') && !rest.empty()) {
    throw UsageError(text(path,
                          " is a URL, but isograd reads and writes only file systems. Give a "
                          "local or mounted path, and an absolute one if a folder is really named ",
                          first));
  }
  if (!first.starts_with('~')) {
    return path;
  }
  const std::optional<std::string> home = home_of(first.substr(1));
  if (!home && first == "~") {
    throw UsageError(text(path, " starts with ~, but this user has no home folder. Set HOME."));
  }
  return home.value_or(first) + rest;
}

}  // namespace isograd::checkpoint
