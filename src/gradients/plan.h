#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace isograd {

/// A parameter that needs room in a bucket.
struct PlanEntry {
  std::size_t parameter = 0;
  std::int64_t count = 0;
  at::ScalarType dtype = at::kFloat;
  /// Whether every rank can be expected to give it exactly one gradient in a backward pass.
  bool regular = false;
  c10::Device device = c10::kCPU;
};

struct BucketPlan {
  struct Slot {
    std::size_t parameter = 0;
    std::int64_t offset = 0;
    std::int64_t count = 0;
    bool operator==(const Slot&) const = default;
  };

  at::ScalarType dtype = at::kFloat;
  std::int64_t count = 0;
  std::vector<Slot> slots;
  c10::Device device = c10::kCPU;
  bool operator==(const BucketPlan&) const = default;
};

struct Plan {
  /// In the order in which they are sent.
  std::vector<BucketPlan> buckets;
  /// This many leave during backward, as they fill. The rest wait for the closing exchange.
  std::size_t early = 0;
};

/// `entries` are in the order in which their gradients arrive. A bucket has one dtype and device,
/// slots that start on cache lines, and at most `bucket_bytes` unless it has a single slot. Only
/// buckets of regular entries are early. The last of those has nothing left to overlap with, so it
/// is early only on a device where others are, whose stream it then follows with no gap.
Plan make_plan(std::span<const PlanEntry> entries, std::int64_t bucket_bytes);

}  // namespace isograd
