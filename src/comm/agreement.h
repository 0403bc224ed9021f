#pragma once

// Small exchanges with which all ranks reach the same conclusion: about a record, a text, or
// whether local work has failed on any of them.

#include <c10/util/FunctionRef.h>

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <variant>
#include <vector>

#include "comm/communicator.h"

namespace isograd {

/// Collective. Whether `holds` is true on every rank.
bool holds_on_all_ranks(const CallScope& scope, bool holds);

/// Collective. Fills `all` with each rank's `own` in turn. These must be equally long.
void all_gather_bytes(const CallScope& scope, std::span<std::byte> all,
                      std::span<const std::byte> own);

/// Collective. Returns each rank's `own`, by rank. For a small record without pointers.
template <typename T>
  requires std::is_trivially_copyable_v<T>
std::vector<T> all_gather_value(const CallScope& scope, const T& own) {
  std::vector<T> all(scope.info().size(), own);
  all_gather_bytes(scope, std::as_writable_bytes(std::span(all)),
                   std::as_bytes(std::span(&own, 1)));
  return all;
}

/// Collective. As `all_gather_value`, for a list that is equally long on all ranks.
template <typename T>
  requires std::is_trivially_copyable_v<T>
std::vector<std::vector<T>> all_gather_values(const CallScope& scope, const std::vector<T>& own) {
  const auto ranks = static_cast<std::size_t>(scope.info().size());
  std::vector<T> flat(ranks * own.size());
  all_gather_bytes(scope, std::as_writable_bytes(std::span(flat)), std::as_bytes(std::span(own)));
  std::vector<std::vector<T>> all;
  all.reserve(ranks);
  for (std::size_t rank = 0; rank < ranks; ++rank) {
    const auto row = std::span(flat).subspan(rank * own.size(), own.size());
    all.emplace_back(row.begin(), row.end());
  }
  return all;
}

/// Collective. Returns the `value` of `root`, which may be any bytes.
std::string broadcast_text(const CallScope& scope, const std::string& value, int root);

/// Collective. Returns each rank's `own`, which may be any bytes, by rank.
std::vector<std::string> all_gather_text(const CallScope& scope, const std::string& own);

/// An error that one rank has caught, and that the others must learn of.
struct LocalFailure {
  std::string message;
  bool is_usage_error = false;
};

struct AgreedFailure {
  /// The ranks of the job that have failed, in the group's order.
  std::vector<int> ranks;
  /// The failure of the first of those ranks.
  LocalFailure first;
};

/// The same on all ranks.
template <typename T>
struct Agreement {
  /// By rank.
  std::vector<T> values;
  /// Empty if no rank has failed.
  std::optional<AgreedFailure> failure;
};

/// Collective. Tells all ranks whether any has failed, and gives them each rank's `value` in the
/// same all-gather. Only a failure costs more: its message is broadcast.
///
/// The caller throws, after its call on the communicator has ended. An exception inside that call
/// would fail the job.
template <typename T = std::monostate>
Agreement<T> agree_on_failure(const CallScope& scope, const std::optional<LocalFailure>& own,
                              const T& value = {}) {
  struct Report {
    T value;
    bool has_failed;
    bool is_usage_error;
  };
  const std::vector<Report> reports =
      all_gather_value(scope, Report{value, own.has_value(), own && own->is_usage_error});
  Agreement<T> agreement;
  agreement.values.reserve(reports.size());
  for (int rank = 0; rank < scope.info().size(); ++rank) {
    agreement.values.push_back(reports[rank].value);
    if (!reports[rank].has_failed) {
      continue;
    }
    if (!agreement.failure) {
      agreement.failure =
          AgreedFailure{.first = {broadcast_text(scope, own ? own->message : "", rank),
                                  reports[rank].is_usage_error}};
    }
    agreement.failure->ranks.push_back(scope.info().members[rank]);
  }
  return agreement;
}

/// Collective. Runs `action`, and throws on all ranks if it throws on any. A rank that failed gets
/// its own exception. The others get a `UsageError` which says that it could not do `what`.
void all_or_none(Communicator& comm, const char* what, c10::function_ref<void()> action);

/// Collective. Fails the job unless all ranks pass rank 0's lines, with an error that shows the
/// first line that differs and ends with `remedy`.
void require_equal(const CallScope& scope, const std::vector<std::string>& lines,
                   const char* remedy, const char* subject = "The model");

}  // namespace isograd
