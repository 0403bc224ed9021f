#pragma once

// Remembers the parameters whose update has failed half-way, so that no checkpoint takes them. The
// record outlives the optimizer, and keeps no parameter alive. Local and thread-safe.

#include <ATen/core/Tensor.h>

#include <vector>

namespace isograd {

void mark_half_updated(const std::vector<at::Tensor>& parameters);
/// True from that call until the parameter is next written in place, as by loading.
bool is_half_updated(const at::Tensor& parameter);

}  // namespace isograd
