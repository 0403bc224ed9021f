#pragma once

// How ranks come to one verdict on a text or a failure.

#include <c10/util/FunctionRef.h>

#include <cstddef>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "comm/communicator.h"

namespace isograd {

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

/// Collective. Returns the `value` of the lowest rank whose value is not empty, if there is one.
std::string first_text(const CallScope& scope, const std::string& value);

/// Collective. Runs `action`, and throws on all ranks if it throws on any. The others' error says
/// that the rank could not do `what`.
void all_or_none(Communicator& comm, const char* what, c10::function_ref<void()> action);

/// Collective. Fails the job unless all ranks pass rank 0's lines, with an error that shows the
/// first line that differs and ends with `remedy`.
void require_equal(const CallScope& scope, const std::vector<std::string>& lines,
                   const char* remedy, const char* subject = "The model");

}  // namespace isograd
