#include "gradients/sharded_flow.h"

#include <ATen/ops/empty.h>
#include <isograd/error.h>

#include <algorithm>

#include "device/transients.h"
#include "trace/span.h"

namespace isograd {
namespace {

using Mark = StepSummary::Mark;

constexpr const char* kShardedPurpose = "the reduction of sharded gradients in backward()";

/// Backward waits for its buckets, or whole gradients would pile up. It waits only this long,
/// because another rank may need this one elsewhere before it sends its own.
constexpr Milliseconds kPatience{500};
/// How many buckets may be under way behind backward, with overlap.
constexpr std::size_t kOverlapDepth = 2;
/// One miss may be a parameter that was frozen for a while.
constexpr int kMostMisses = 2;

}  // namespace

ShardedFlow::ShardedFlow(std::vector<at::Tensor> parameters, std::vector<ShardSpec> specs,
                         std::shared_ptr<Communicator> comm, const GradientFlow::Options& options)
    : comm_(std::move(comm)), options_(options), arrivals_(parameters.size()) {
  // The first step must save memory too, so it starts from a guess that all ranks share.
  const at::Tensor trainable = at::empty({std::ssize(parameters)}, at::kBool);
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    trainable.data_ptr<bool>()[index] = parameters[index].requires_grad();
    if (has_streams(parameters[index].device())) {
      streams_.emplace(parameters[index].device());
    }
    entries_.push_back({.parameter = std::move(parameters[index]), .spec = specs[index]});
    order_.push_back(parameters.size() - 1 - index);
  }
  comm_->run(Operation::all_reduce(trainable, ReduceOp::Max), kShardedPurpose);
  std::vector<std::size_t> regular = order_;
  std::erase_if(regular, [&](std::size_t index) { return !trainable.data_ptr<bool>()[index]; });
  set_early(regular);
}

Plan ShardedFlow::plan_for(const std::vector<std::size_t>& parameters) const {
  std::vector<PlanEntry> wanted;
  wanted.reserve(parameters.size());
  for (const std::size_t index : parameters) {
    const at::Tensor& parameter = entries_[index].parameter;
    wanted.push_back({.parameter = index,
                      .count = entries_[index].spec.count,
                      .dtype = parameter.scalar_type(),
                      .regular = true,
                      .device = parameter.device()});
  }
  return make_plan(wanted, options_.bucket_bytes);
}

void ShardedFlow::set_early(const std::vector<std::size_t>& parameters) {
  regular_ = parameters;
  Plan plan = plan_for(parameters);
  plan.buckets.resize(plan.early);
  early_ = std::move(plan.buckets);
  for (Entry& entry : entries_) {
    entry.bucket.reset();
  }
  for (std::size_t bucket = 0; bucket < early_.size(); ++bucket) {
    for (const BucketPlan::Slot& slot : early_[bucket].slots) {
      entries_[slot.parameter].bucket = bucket;
    }
  }
}

void ShardedFlow::begin_pass(Pace pace) {
  if (clearing_due_) {
    clear_gradients();
  }
  pace_ = pace;
  arrivals_.begin_pass();
  patient_ = true;
  missing_.assign(early_.size(), 0);
  for (Entry& entry : entries_) {
    entry.placeholder.reset();
    entry.awaited = entry.bucket && entry.parameter.requires_grad();
    if (entry.awaited) {
      ++missing_[*entry.bucket];
    }
  }
}

void ShardedFlow::open(StepSummary opening, Divisor divisor) {
  early_divisor_ = std::make_shared<double>(1);
  if (!early_.empty()) {
    count_ahead(*comm_, std::move(opening), divisor, early_divisor_);
  }
}

ShardedGradient& ShardedFlow::attach(std::size_t parameter) {
  Entry& entry = entries_[parameter];
  if (entry.placeholder.defined()) {
    return *ShardedGradient::of(entry.placeholder);
  }
  at::Tensor& current = entry.parameter.mutable_grad();
  if (ShardedGradient* gradient = ShardedGradient::of(current)) {
    if (gradient->spec() != entry.spec) {
      throw UsageError("A gradient was sharded for another optimizer. Call zero_grad first.");
    }
    entry.placeholder = current;
    return *gradient;
  }
  if (!entry.storage || entry.storage.use_count() > 1) {
    entry.storage = ShardedGradient::create(entry.parameter, entry.spec, comm_);
  }
  entry.placeholder = ShardedGradient::placeholder(entry.storage, entry.parameter);
  ShardedGradient& gradient = *ShardedGradient::of(entry.placeholder);
  gradient.clear();
  if (current.defined()) {
    gradient.local = std::exchange(current, entry.placeholder);
    entry.fresh = true;
  }
  return gradient;
}

void ShardedFlow::before_gradient(std::size_t parameter, const at::Tensor& gradient) {
  if (!gradient.defined()) {
    return;
  }
  // Autograd accumulates into the whole tensor, which is `.grad` until `after_gradient`.
  at::Tensor local = std::exchange(attach(parameter).local, {});
  Entry& entry = entries_[parameter];
  if (local.defined() && has_streams(local.device()) && streams_->join()) {
    record_stream(local);
  }
  entry.parameter.mutable_grad() = std::move(local);
  entry.fresh = true;
}

void ShardedFlow::after_gradient(std::size_t parameter) {
  Entry& entry = entries_[parameter];
  at::Tensor& current = entry.parameter.mutable_grad();
  if (entry.placeholder.defined() && current.defined() && !current.is_same(entry.placeholder)) {
    attach(parameter).local = std::exchange(current, entry.placeholder);
  }
  if (has_streams(entry.parameter.device())) {
    streams_->add();
  }
  arrivals_.note(parameter);
  if (std::exchange(entry.awaited, false) && --missing_[*entry.bucket] == 0 &&
      pace_ == Pace::AsTheyFill) {
    send_full_buckets();
  }
}

void ShardedFlow::include_all() {
  for (std::size_t parameter = 0; parameter < entries_.size(); ++parameter) {
    if (entries_[parameter].parameter.grad().defined()) {
      attach(parameter);
      entries_[parameter].fresh = true;
    }
  }
}

void ShardedFlow::clear_stale() {
  for (Entry& entry : entries_) {
    if (!entry.fresh) {
      entry.parameter.mutable_grad().reset();
    }
  }
}

ShardBatch ShardedFlow::ship(const BucketPlan& bucket, Landing& landing) {
  const bool other_streams = has_streams(bucket.device) && streams_->join();
  ShardBatch batch{bucket.dtype, bucket.device};
  for (const BucketPlan::Slot& slot : bucket.slots) {
    ShardedGradient& gradient = attach(slot.parameter);
    TensorShard shard{.spec = gradient.spec(), .own = gradient.claim(bucket.dtype)};
    if (const at::Tensor local = std::exchange(gradient.local, {}); local.defined()) {
      if (other_streams) {
        record_stream(local);
      }
      shard.whole = contiguous_as(local, bucket.dtype);
    }
    landing.emplace_back(slot.parameter, at::Tensor());
    if (!shard.own.defined()) {
      shard.own = landing.back().second = at::empty({shard.spec.range(comm_->info().rank).size},
                                                    at::device(bucket.device).dtype(bucket.dtype));
    }
    batch.shards.push_back(std::move(shard));
  }
  note_transients(c10::fmap(batch.shards, [](const TensorShard& each) { return each.whole; }));
  return batch;
}

void ShardedFlow::land(const Landing& landing, double divisor) {
  for (const auto& [parameter, range] : landing) {
    ShardedGradient& gradient = attach(parameter);
    gradient.reweigh(divisor);
    gradient.add(range);
  }
}

void ShardedFlow::reduce(const BucketPlan& bucket, const std::shared_ptr<const double>& divisor) {
  const Span span(Activity::Bucket, "bucket");
  Landing landing;
  const ShardBatch batch = ship(bucket, landing);
  comm_->run(kShardedPurpose,
             [&](const CallScope& scope) { reduce_scatter_coalesced(scope, batch, *divisor); });
  land(landing, *divisor);
}

void ShardedFlow::start(const BucketPlan& bucket) {
  const Span span(Activity::Bucket, "bucket", static_cast<std::int64_t>(sent_));
  Landing landing;
  ShardWork work =
      ShardWork::reduce_scatter(*comm_, kShardedPurpose, ship(bucket, landing), early_divisor_);
  in_flight_.emplace_back(std::move(work), std::move(landing));
}

void ShardedFlow::finish_oldest() {
  auto [work, landing] = std::move(in_flight_.front());
  in_flight_.pop_front();
  if (streams_) {
    streams_->join();
  }
  work.finish();
  land(landing, *early_divisor_);
}

std::size_t ShardedFlow::ready() const {
  std::size_t count = sent_;
  while (early_divisor_ && count < early_.size() && missing_[count] == 0) {
    ++count;
  }
  return count;
}

void ShardedFlow::send_full_buckets() {
  while (sent_ < ready()) {
    start(early_[sent_]);
    ++sent_;
    // Without overlap, sleeping here gives the communicator's thread this one's core.
    while (in_flight_.size() > (options_.overlap ? kOverlapDepth : 0)) {
      if (!in_flight_.front().first.settle(Deadline(patient_ ? kPatience : Milliseconds(0)))) {
        patient_ = false;
        break;
      }
      finish_oldest();
    }
  }
}

void ShardedFlow::flush(std::size_t count) {
  while (sent_ < std::min(count, early_.size())) {
    const BucketPlan& bucket = early_[sent_];
    // On a device the two ways count their calls differently, and all ranks must count alike.
    if (options_.overlap || !bucket.device.is_cpu()) {
      start(bucket);
    } else {
      reduce(bucket, early_divisor_);
    }
    ++sent_;
    while (in_flight_.size() > kOverlapDepth) {
      finish_oldest();
    }
  }
}

void ShardedFlow::flush_blanks() {
  for (; sent_ < early_.size(); ++sent_) {
    ShardBatch blank{early_[sent_].dtype, early_[sent_].device};
    for (const BucketPlan::Slot& slot : early_[sent_].slots) {
      blank.shards.push_back({.spec = entries_[slot.parameter].spec});
    }
    ShardWork::reduce_scatter(*comm_, kShardedPurpose, std::move(blank), early_divisor_);
  }
}

void ShardedFlow::vote(StepSummary& summary) const {
  for (std::size_t parameter = 0; parameter < entries_.size(); ++parameter) {
    const Entry& entry = entries_[parameter];
    const ShardedGradient* gradient = ShardedGradient::of(entry.parameter.grad());
    if (entry.fresh && gradient != nullptr) {
      summary.mark(parameter, Mark::Used);
    }
    if (gradient != nullptr && gradient->local.defined()) {
      summary.mark(parameter, Mark::Late);
    }
    if (arrivals_.is_irregular(parameter)) {
      summary.mark(parameter, Mark::Irregular);
    }
  }
}

void ShardedFlow::complete(const StepSummary& result, double divisor) {
  while (!in_flight_.empty()) {
    finish_oldest();
  }
  std::vector<std::size_t> late = order_;
  std::erase_if(late, [&](std::size_t index) { return !result.any(index, Mark::Late); });
  const auto shared_divisor = std::make_shared<const double>(divisor);
  for (const BucketPlan& bucket : plan_for(late).buckets) {
    reduce(bucket, shared_divisor);
  }
  if (streams_) {
    streams_->join();
    streams_->narrow();
  }
  for (std::size_t parameter = 0; parameter < entries_.size(); ++parameter) {
    if (result.any(parameter, Mark::Used)) {
      attach(parameter).reweigh(divisor);
      entries_[parameter].parameter.mutable_grad() = entries_[parameter].placeholder;
    }
  }
  update_plan(result);
  end_step();
}

void ShardedFlow::update_plan(const StepSummary& result) {
  const auto is_used = [&](std::size_t index) { return result.any(index, Mark::Used); };
  if (std::ranges::none_of(order_, is_used)) {
    return;
  }
  const auto is_regular = [&](std::size_t index) {
    return is_used(index) && !result.any(index, Mark::Irregular);
  };
  for (const std::size_t index : regular_) {
    entries_[index].misses += is_regular(index) ? 0 : 1;
  }
  bool newcomers = false;
  for (const std::size_t index : order_) {
    newcomers |= is_regular(index) && !std::exchange(entries_[index].placed, true);
  }
  if (newcomers) {
    arrivals_.sort(*comm_, order_);
  }
  std::vector<std::size_t> regular = order_;
  std::erase_if(regular, [&](std::size_t index) {
    return !is_regular(index) || entries_[index].misses >= kMostMisses;
  });
  if (regular != regular_) {
    set_early(regular);
  }
}

void ShardedFlow::clear_gradients() {
  for (Entry& entry : entries_) {
    entry.parameter.mutable_grad().reset();
  }
  clearing_due_ = false;
}

void ShardedFlow::abort(Clearing clearing) {
  clearing_due_ = true;
  if (clearing == Clearing::Now) {
    clear_gradients();
  }
  // Buckets in flight may still write to the ranges.
  in_flight_.clear();
  for (Entry& entry : entries_) {
    entry.storage = {};
  }
  end_step();
}

void ShardedFlow::end_step() {
  for (Entry& entry : entries_) {
    entry.placeholder.reset();
    entry.fresh = false;
  }
  arrivals_.end_step();
  sent_ = 0;
  early_divisor_.reset();
}

}  // namespace isograd
