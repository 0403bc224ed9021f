#pragma once

#include <memory>
#include <string>
#include <vector>

#include "sharding/local_optimizer.h"

namespace isograd {

/// "SGD", "Adam" or "AdamW" on LibTorch's fused kernels, for contiguous tensors of at least 32
/// bits. The groups have no settings until `set_settings`.
std::unique_ptr<LocalOptimizer> make_fused_optimizer(
    const std::string& kind, const std::vector<std::vector<at::Tensor>>& groups);

}  // namespace isograd
