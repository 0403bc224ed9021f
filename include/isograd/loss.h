#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <utility>

namespace isograd {

/// What a loss function returns: the loss, and optionally the number of items, such as samples or
/// tokens, that it covers.
struct Loss {
  // NOLINTNEXTLINE(google-explicit-constructor)
  Loss(at::Tensor value, std::optional<std::int64_t> count = std::nullopt)
      : value(std::move(value)), count(count) {}

  at::Tensor value;
  std::optional<std::int64_t> count;
};

}  // namespace isograd
