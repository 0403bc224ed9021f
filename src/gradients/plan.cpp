#include "gradients/plan.h"

#include <algorithm>
#include <list>

namespace isograd {
namespace {

constexpr std::int64_t kAlignment = 64;

/// Appends the buckets of one kind of entry, in the order in which they become full.
void fill(std::vector<BucketPlan>& out, std::span<const PlanEntry> entries, bool regular,
          std::int64_t bucket_bytes) {
  std::list<BucketPlan> buckets;
  for (const PlanEntry& entry : entries) {
    if (entry.regular != regular) {
      continue;
    }
    const auto element_bytes = static_cast<std::int64_t>(c10::elementSize(entry.dtype));
    const std::int64_t unit = kAlignment / element_bytes;
    const auto open = std::find_if(buckets.rbegin(), buckets.rend(), [&](const BucketPlan& bucket) {
      return bucket.dtype == entry.dtype && bucket.device == entry.device;
    });
    std::int64_t offset = open == buckets.rend() ? 0 : (open->count + unit - 1) / unit * unit;
    if (open == buckets.rend() || (offset + entry.count) * element_bytes > bucket_bytes) {
      buckets.push_back({.dtype = entry.dtype, .device = entry.device});
      offset = 0;
    } else {
      buckets.splice(buckets.end(), buckets, std::prev(open.base()));
    }
    buckets.back().slots.push_back({entry.parameter, offset, entry.count});
    buckets.back().count = offset + entry.count;
  }
  std::ranges::move(buckets, std::back_inserter(out));
}

}  // namespace

Plan make_plan(std::span<const PlanEntry> entries, std::int64_t bucket_bytes) {
  Plan plan;
  fill(plan.buckets, entries, /*regular=*/true, bucket_bytes);
  plan.early = plan.buckets.size();
  if (plan.early == 1 || (plan.early > 1 && plan.buckets.back().device.is_cpu())) {
    --plan.early;
  }
  fill(plan.buckets, entries, /*regular=*/false, bucket_bytes);
  return plan;
}

}  // namespace isograd
