#include "gradients/plan.h"

#include <algorithm>
#include <array>
#include <list>
#include <utility>

namespace isograd {
namespace {

constexpr std::int64_t kAlignment = 64;
/// A single miss may be a parameter that was frozen for a while.
constexpr int kMostMisses = 2;

/// Appends the buckets of the regular or of the irregular entries, in the order in which they
/// become full.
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
      return bucket.dtype == entry.dtype && bucket.device == entry.device &&
             bucket.sharded == entry.sharded && !bucket.alone && !entry.alone;
    });
    std::int64_t offset = open == buckets.rend() ? 0 : (open->count + unit - 1) / unit * unit;
    if (open == buckets.rend() || (offset + entry.count) * element_bytes > bucket_bytes) {
      buckets.push_back({.dtype = entry.dtype,
                         .device = entry.device,
                         .sharded = entry.sharded,
                         .alone = entry.alone});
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

BucketPlanner::BucketPlanner(std::vector<PlanEntry> parameters, std::int64_t bucket_bytes)
    : entries_(std::move(parameters)), bucket_bytes_(bucket_bytes) {
  for (PlanEntry& entry : entries_) {
    histories_.push_back({.may_be_early = std::exchange(entry.regular, false)});
  }
}

void BucketPlanner::guess(std::size_t parameter) {
  entries_[parameter].regular = histories_[parameter].may_be_early;
  histories_[parameter].has_slot = true;
  histories_[parameter].position = std::ssize(entries_) - 1 - static_cast<std::int64_t>(parameter);
}

void BucketPlanner::plan_for_hook() {
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    entries_[index].regular = histories_[index].may_be_early = false;
    entries_[index].alone = false;
  }
}

bool BucketPlanner::observe(c10::function_ref<Usage(std::size_t)> usage,
                            c10::function_ref<std::vector<std::int32_t>()> arrival_order) {
  std::array<bool, 2> kind_used{};  // Whole gradients, then sharded ones.
  bool any_new = false;
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    const bool used = usage(index) != Usage::Unused;
    kind_used.at(entries_[index].sharded ? 1 : 0) |= used;
    any_new |= used && !histories_[index].has_been_used;
  }
  const std::vector<std::int32_t> order = any_new ? arrival_order() : std::vector<std::int32_t>();
  bool changed = any_new;
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    // A step without gradients of a kind says nothing about the usual ones.
    if (!kind_used.at(entries_[index].sharded ? 1 : 0)) {
      continue;
    }
    History& history = histories_[index];
    const Usage now = usage(index);
    // An all-reduce's bucket owns memory, which it keeps if new parameters go after the old ones.
    if (any_new && now != Usage::Unused && (entries_[index].sharded || !history.has_been_used)) {
      history.position = order[index] + (entries_[index].sharded ? 0 : end_position_);
      history.has_slot = history.has_been_used = true;
    }
    history.misses += entries_[index].regular && now != Usage::Regular ? 1 : 0;
    const bool regular =
        history.may_be_early && now == Usage::Regular && history.misses < kMostMisses;
    changed |= std::exchange(entries_[index].regular, regular) != regular;
  }
  end_position_ += any_new ? std::ssize(entries_) : 0;
  return changed;
}

Plan BucketPlanner::plan() const {
  std::vector<PlanEntry> entries = entries_;
  std::erase_if(entries,
                [&](const PlanEntry& each) { return !histories_[each.parameter].has_slot; });
  std::ranges::stable_sort(
      entries, {}, [&](const PlanEntry& each) { return histories_[each.parameter].position; });
  return make_plan(entries, bucket_bytes_);
}

}  // namespace isograd
