#pragma once

// Which gradients share a bucket, and which buckets are sent during backward. No communication.

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>
#include <c10/util/FunctionRef.h>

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
  /// Whether its gradient is reduce-scattered, rather than all-reduced.
  bool sharded = false;
  /// Whether it shares its bucket with no other.
  bool alone = false;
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
  bool sharded = false;
  bool alone = false;
  bool operator==(const BucketPlan&) const = default;
};

struct Plan {
  /// In the order in which they are sent.
  std::vector<BucketPlan> buckets;
  /// This many buckets are early: they are sent during backward, as they fill. The others are sent
  /// in the commit, once the ranks know which of them are needed.
  std::size_t early = 0;
};

/// `entries` are in the order in which their gradients arrive. A bucket has one dtype, device and
/// kind of reduction, slots that start on cache lines, and at most `bucket_bytes` unless it has a
/// single slot. Only buckets of regular entries are early. The last of those has nothing left to
/// overlap with, so it is early only on a device with other early buckets, whose stream it follows.
Plan make_plan(std::span<const PlanEntry> entries, std::int64_t bucket_bytes);

/// Learns a plan from the steps. All ranks give it the same facts, so all get the same plan.
///
/// A parameter gets a slot when it is first used. One that some rank leaves out or reaches twice
/// would hold up its bucket, so it moves out of the early buckets: for good, the second time.
class BucketPlanner {
 public:
  enum class Usage : std::uint8_t { Unused, Irregular, Regular };

  /// One entry for each parameter. Here `regular` says whether it may ever be in an early bucket.
  BucketPlanner(std::vector<PlanEntry> parameters, std::int64_t bucket_bytes);

  /// Before the first step: expects `parameter` to be regular, and gradients to arrive in the
  /// reverse order of the parameters.
  void guess(std::size_t parameter);
  /// From now on no bucket is early, and no parameter is alone in one unless it fills it.
  void plan_for_hook();
  /// Takes in a step, and returns whether the plan has changed. `arrival_order` gives each
  /// parameter's position in the backward pass, and is called only if a parameter is new.
  bool observe(c10::function_ref<Usage(std::size_t)> usage,
               c10::function_ref<std::vector<std::int32_t>()> arrival_order);
  [[nodiscard]] Plan plan() const;

 private:
  struct History {
    bool may_be_early = false;
    bool has_slot = false;
    bool has_been_used = false;
    int misses = 0;
    std::int64_t position = 0;
  };

  std::vector<PlanEntry> entries_;
  std::vector<History> histories_;
  std::int64_t bucket_bytes_;
  /// Beyond every position that has been given out.
  std::int64_t end_position_ = 0;
};

}  // namespace isograd
