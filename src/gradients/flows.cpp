#include "gradients/flows.h"

#include <algorithm>

namespace isograd {

Flows::Flows(const std::vector<at::Tensor>& parameters,
             const std::vector<std::optional<ShardSpec>>& specs,
             const std::shared_ptr<Communicator>& comm, GradientFlow::Options options)
    : first_sharded_(std::ranges::count(specs, false, &std::optional<ShardSpec>::has_value)) {
  std::vector<at::Tensor> whole;
  std::vector<at::Tensor> sharded;
  std::vector<ShardSpec> their_specs;
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    places_.push_back(specs[index] ? first_sharded_ + sharded.size() : whole.size());
    (specs[index] ? sharded : whole).push_back(parameters[index]);
    if (specs[index]) {
      their_specs.push_back(*specs[index]);
    }
  }
  if (!sharded.empty()) {
    sharded_.emplace(std::move(sharded), std::move(their_specs), comm, options);
    // Ranks could fill the early buckets of two flows in different orders.
    options.overlap = false;
  }
  whole_.emplace(whole, *comm, options);
}

void Flows::begin_pass(GradientFlow::Pace pace) {
  whole_->begin_pass(pace);
  if (sharded_) {
    sharded_->begin_pass(suspended_ ? GradientFlow::Pace::AtTheFlush : pace);
  }
}

void Flows::open(const StepSummary& opening, Divisor divisor) {
  whole_->open(opening, divisor);
  if (sharded_) {
    sharded_->open(opening, divisor);
  }
}

void Flows::before_gradient(std::size_t parameter, const at::Tensor& gradient) {
  if (const std::size_t place = places_[parameter]; place >= first_sharded_) {
    sharded_->before_gradient(place - first_sharded_, gradient);
  } else if (!suspended_) {
    whole_->before_gradient(place, gradient);
  }
}

void Flows::after_gradient(std::size_t parameter) {
  if (const std::size_t place = places_[parameter]; place >= first_sharded_) {
    sharded_->after_gradient(place - first_sharded_);
  } else if (!suspended_) {
    whole_->after_gradient(place);
  }
}

void Flows::include_all() {
  whole_->include_all();
  if (sharded_) {
    sharded_->include_all();
  }
}

void Flows::clear_stale() {
  whole_->clear_stale();
  if (sharded_) {
    sharded_->clear_stale();
  }
}

std::size_t Flows::ready() const {
  return sharded_ ? sharded_->ready() : 0;
}

void Flows::send_agreed(std::size_t count) {
  if (sharded_) {
    sharded_->flush(count);
  }
}

void Flows::flush() {
  suspended_ ? whole_->flush_blanks() : whole_->flush();
  if (sharded_) {
    suspended_ ? sharded_->flush_blanks() : sharded_->flush();
  }
}

void Flows::flush_anything() {
  whole_->flush_anything();
  if (sharded_) {
    sharded_->flush_blanks();
  }
}

void Flows::vote(StepSummary& summary) const {
  whole_->vote(summary);
  if (sharded_) {
    StepSummary rest = summary.from(first_sharded_);
    sharded_->vote(rest);
  }
}

void Flows::complete(const StepSummary& result, double divisor) {
  whole_->complete(result, divisor);
  if (sharded_) {
    sharded_->complete(result.from(first_sharded_), divisor);
  }
}

void Flows::abort(Clearing clearing) {
  whole_->abort(clearing);
  if (sharded_) {
    sharded_->abort(clearing);
  }
}

bool Flows::has_early_buckets() const {
  return whole_->has_early_buckets() || (sharded_ && sharded_->has_early_buckets());
}

}  // namespace isograd
