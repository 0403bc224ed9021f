#include "sharding/exchange_scripts.h"

#include <algorithm>
#include <utility>

namespace isograd {
namespace {

using Reason = UnshardRequest::Reason;

/// The request without what changes from step to step, and can wait for the next exchange.
UnshardRequest pattern_of(UnshardRequest request) {
  request.visit = 0;
  request.edits = 0;
  request.follows_other_launch = 0;
  request.drops_scripts = 0;
  return request;
}

bool are_in_one_pass(const UnshardRequest& one, const UnshardRequest& other) {
  return one.reason == other.reason && one.is_in_pass == other.is_in_pass &&
         one.commits == other.commits;
}

}  // namespace

void ExchangeScripts::observe(std::span<const UnshardRequest> requests) {
  if (std::ranges::any_of(requests, &UnshardRequest::drops_scripts)) {
    *this = {};
  }
  const UnshardRequest request = pattern_of(requests.front());
  const bool is_regular =
      (request.reason == Reason::Forward || request.reason == Reason::Backward) &&
      request.copy_edits == 0 &&
      std::ranges::count(requests, request, pattern_of) == std::ssize(requests);
  // A rank that plays a script to its end would leave out the other launch.
  if (is_regular && recording_ && are_in_one_pass(request, recording_->first) &&
      !request.same_as(recording_->first) &&
      std::ranges::none_of(requests, &UnshardRequest::follows_other_launch)) {
    recording_->rest.push_back(request);
    return;
  }
  end_run();
  if (const Run* run = find(request); is_regular && run != nullptr && run->is_script) {
    remaining_ = run->rest;
  } else if (is_regular) {
    recording_ = Run{request};
  }
}

ExchangeScripts::Run* ExchangeScripts::find(const UnshardRequest& first) {
  const auto found = std::ranges::find(known_, first, &Run::first);
  return found != known_.end() ? &*found : nullptr;
}

void ExchangeScripts::end_run() {
  std::optional<Run> ended = std::exchange(recording_, std::nullopt);
  if (!ended) {
    return;
  }
  if (Run* earlier = find(ended->first)) {
    ended->is_script = !ended->rest.empty() && ended->rest == earlier->rest;
    *earlier = *std::move(ended);
  } else {
    known_.push_back(*std::move(ended));
  }
}

bool ExchangeScripts::expects(const UnshardRequest& request) const {
  return is_running() && remaining_.front() == pattern_of(request);
}

UnshardRequest ExchangeScripts::take_next() {
  const UnshardRequest next = remaining_.front();
  remaining_.pop_front();
  return next;
}

}  // namespace isograd
