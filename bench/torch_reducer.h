#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <string>
#include <vector>

#include "gloo.h"
#include "workloads.h"

namespace bench {

struct ReducerSettings {
  std::string name;
  c10::intrusive_ptr<c10d::ProcessGroup> group;
  bool batched_grad_copy = false;
};

/// The settings of `c10d::Reducer` that are worth trying with this version of LibTorch.
std::vector<ReducerSettings> reducer_settings(const std::vector<GlooGroup>& groups);

/// Collective. The workload under LibTorch's `c10d::Reducer`, driven as Python's
/// DistributedDataParallel drives it: with gradients as bucket views, no search for unused
/// parameters, and buckets rebuilt in the order of the first backward.
Workload with_torch_reducer(const Workload& workload,

                            const ReducerSettings& settings);

}  // namespace bench
