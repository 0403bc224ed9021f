#include "base/settings.h"

#include <isograd/error.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>

#include "base/text.h"

namespace isograd {
namespace {

template <typename Number>
std::optional<Number> parse(std::string_view value) {
  Number number{};
  const char* end = value.data() + value.size();
  const auto result = std::from_chars(value.data(), value.data() + value.size(), number);
  return result.ec == std::errc() && result.ptr == end ? std::optional(number) : std::nullopt;
}

std::optional<Milliseconds> duration_in(const char* name) {
  const auto value = variable(name);
  if (!value) {
    return std::nullopt;
  }
  const double seconds = parse<double>(*value).value_or(0);
  if (!(seconds > 0 && seconds < 1e9)) {
    throw UsageError(text(name, " is \"", *value, "\", but must be a positive number of seconds."));
  }
  return std::chrono::ceil<Milliseconds>(std::chrono::duration<double>(seconds));
}

/// A misspelt setting would otherwise leave its default in force unnoticed.
void warn_of_unknown_variables() {
  constexpr std::string_view kPrefix = "ISOGRAD_";
  static constexpr std::array kSettings{"TIMEOUT",   "PEER_TIMEOUT", "EXACT",
                                        "TRANSPORT", "CHUNK_BYTES",  "POOL",
                                        "SECRET",    "MIN_RANKS",    "TRACE"};
  // ./dev and the tests read these, and Python's `init` writes EXPORTED.
  static constexpr std::array kOthers{"CACHE",       "EXPORTED",      "FUZZ_ROUNDS",
                                      "PHASE_TIMES", "REQUIRE_HOSTS", "SOAK"};
  for (const char* const* entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view assignment = *entry;
    const std::string_view name = assignment.substr(0, assignment.find('='));
    const auto is_named = [&](const char* known) { return name.substr(kPrefix.size()) == known; };
    if (!name.starts_with(kPrefix) || std::ranges::any_of(kSettings, is_named) ||
        std::ranges::any_of(kOthers, is_named)) {
      continue;
    }
    std::string settings;
    for (const char* setting : kSettings) {
      settings += text(settings.empty() ? "" : ", ", kPrefix, setting);
    }
    // The value is left out, because it may be the secret.
    warn(text(name, " is not a setting, and has no effect. The settings are ", settings, "."));
  }
}

}  // namespace

std::optional<std::string> variable(const char* name) {
  const char* raw = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  const std::string value = raw == nullptr ? "" : raw;
  const char* space = " \t\r\n";
  const std::size_t first = value.find_first_not_of(space);
  if (first == std::string::npos) {
    return std::nullopt;
  }
  return value.substr(first, value.find_last_not_of(space) + 1 - first);
}

std::int64_t parse_integer(std::string_view value, std::string_view source, std::int64_t low,
                           std::int64_t high) {
  const auto number = parse<std::int64_t>(value);
  if (!number || *number < low || *number > high) {
    throw UsageError(text(source, " is \"", value, "\", but must be a whole number from ", low,
                          " to ", high, "."));
  }
  return *number;
}

Settings Settings::from_environment() {
  warn_of_unknown_variables();
  Settings settings;
  if (const auto value = variable("ISOGRAD_TRANSPORT")) {
    if (*value == "gloo") {
      settings.transport = TransportChoice::Gloo;
    } else if (*value != "auto") {
      throw UsageError(
          text("ISOGRAD_TRANSPORT is \"", *value, R"(", but must be "auto" or "gloo".)"));
    }
  }
  settings.timeout = duration_in("ISOGRAD_TIMEOUT").value_or(settings.timeout);
  settings.peer_timeout = duration_in("ISOGRAD_PEER_TIMEOUT").value_or(settings.peer_timeout);
  settings.exact =
      parse_integer(variable("ISOGRAD_EXACT").value_or("0"), "ISOGRAD_EXACT", 0, 1) == 1;
  if (const auto value = variable("ISOGRAD_CHUNK_BYTES")) {
    settings.chunk_bytes = parse_integer(*value, "ISOGRAD_CHUNK_BYTES", 64, 1 << 30);
  }
  settings.pool = parse_integer(variable("ISOGRAD_POOL").value_or("1"), "ISOGRAD_POOL", 0, 1) == 1;
  settings.secret = variable("ISOGRAD_SECRET").value_or("");
  settings.min_ranks = static_cast<int>(parse_integer(variable("ISOGRAD_MIN_RANKS").value_or("1"),
                                                      "ISOGRAD_MIN_RANKS", 1, UINT16_MAX));
  settings.trace = variable("ISOGRAD_TRACE").value_or("");
  return settings;
}

std::string Settings::describe_shared() const {
  return text("ISOGRAD_TRANSPORT=", transport == TransportChoice::Gloo ? "gloo" : "auto",
              ", ISOGRAD_EXACT=", exact,
              ", ISOGRAD_PEER_TIMEOUT=", Deadline(peer_timeout).seconds(),
              " and ISOGRAD_CHUNK_BYTES=", chunk_bytes);
}

}  // namespace isograd
