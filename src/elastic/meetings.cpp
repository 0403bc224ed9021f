#include "elastic/meetings.h"

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "base/text.h"
#include "comm/agreement.h"
#include "comm/transients.h"
#include "compat/autocast.h"
#include "device/huge_pages.h"
#include "elastic/redistribution.h"
#include "job/job.h"

namespace isograd::elastic {
namespace {

constexpr std::size_t kSmallestBucket = std::size_t{1} << 20;
constexpr std::size_t kLargestBucket = std::size_t{25} << 20;
constexpr std::size_t kBucketsPerModel = 16;

}  // namespace

Meetings::Meetings(ShardStore& store, Units* units, std::int64_t& calls, Rethrow rethrow)
    : store_(store),
      units_(units),
      calls_(calls),
      rethrow_(rethrow),
      terms_(store.params().size()),
      is_late_(terms_.size()),
      used_(terms_.size()),
      hooks_(store.parameters(), *this) {
  for (const ManagedParam& param : store.params()) {
    bucket_bytes_ += param.was_frozen ? 0 : param.parameter.nbytes() / kBucketsPerModel;
  }
  bucket_bytes_ = std::clamp(bucket_bytes_, kSmallestBucket, kLargestBucket);
}

void Meetings::set_comm(std::shared_ptr<Communicator> comm) {
  pool_.reset();
  comm_ = std::move(comm);
  if (!comm_) {
    return;
  }
  const bool is_on_one_host = std::ssize(comm_->job().neighbours()) == comm_->info().size();
  order_ = comm_->context().settings.exact || (is_on_one_host && store_.device().is_cpu())
               ? Order::OfMicroBatches
               : Order::Any;
  pool_.emplace(*comm_, store_.parameters(), bucket_bytes_);
}

std::vector<Request> Meetings::await_all(const Request& own) {
  const std::scoped_lock lock(mutex_);
  while (true) {
    std::vector<Request> all =
        c10::fmap(meet(own, {}), [](const Attendee& each) { return each.request; });
    if (std::ranges::count(all, own.reason, &Request::reason) == std::ssize(all)) {
      return all;
    }
  }
}

void Meetings::gather(std::size_t unit, const std::vector<at::Tensor>& outputs) {
  const std::scoped_lock lock(mutex_);
  meet({Request::Reason::Gather, static_cast<std::int64_t>(unit)}, outputs);
}

void Meetings::begin_step() {
  end_step();
  used_.assign(used_.size(), false);
  must_repeat_ = false;
  is_in_step_ = true;
  if (has_streams(store_.device())) {
    streams_.emplace(store_.device()).add();
  }
  drop_fork_copies();
}

void Meetings::run_last_pass(c10::function_ref<void()> backward) {
  is_listening_ = true;
  pool_->open();
  const auto stop_listening = c10::make_scope_exit([&] {
    const std::scoped_lock lock(mutex_);
    is_listening_ = false;
    pool_->close();
  });
  backward();
}

bool Meetings::end_round(bool has_failed) {
  const std::scoped_lock lock(mutex_);
  for (std::size_t index = 0; index < terms_.size(); ++index) {
    const ManagedParam& param = store_.params()[index];
    if (!param.group && param.parameter.grad().defined() && !std::exchange(has_warned_, true)) {
      warn(text(
          param.name, " gets a gradient, but the ElasticTrainer's optimizer does not have it. ",
          "The trainer drops that gradient, so no second optimizer can train it. Add it to a ",
          "group, or freeze it."));
    }
    if (!param.group || param.spec.count == 0) {
      param.parameter.mutable_grad().reset();
    } else if (terms_[index] == Term::None && param.parameter.grad().defined()) {
      terms_[index] = Term::Waiting;
    }
  }
  const std::vector<Request> all =
      await_all({.reason = Request::Reason::EndOfRound, .flag = has_failed ? 1 : 0});
  std::ranges::fill(terms_, Term::None);
  return std::ranges::any_of(all, &Request::flag);
}

void Meetings::end_step() {
  const std::scoped_lock lock(mutex_);
  is_in_step_ = false;
  if (streams_) {
    streams_->join();
    streams_.reset();
  }
  std::ranges::fill(terms_, Term::None);
  for (const at::Tensor& parameter : store_.parameters()) {
    parameter.mutable_grad().reset();
  }
}

void Meetings::after_gradient(std::size_t parameter) {
  const std::scoped_lock lock(mutex_);
  const ManagedParam& param = store_.params()[parameter];
  if (streams_) {
    streams_->add();
  }
  if (!is_listening_ || !param.group || param.spec.count == 0 ||
      !param.parameter.grad().defined()) {
    return;
  }
  if (terms_[parameter] == Term::Sent) {
    terms_[parameter] = Term::Repeated;
  } else if (terms_[parameter] == Term::None && !is_late_[parameter]) {
    terms_[parameter] = Term::Waiting;
    new_bytes_ += param.parameter.nbytes();
  }
  if (new_bytes_ >= bucket_bytes_) {
    in_hook(rethrow_, [&] { meet({Request::Reason::FullBucket}, {}); });
  }
}

std::vector<Meetings::Attendee> Meetings::meet(const Request& own,
                                               const std::vector<at::Tensor>& outputs) {
  const c10::NoGradGuard no_grad;
  const AutocastOffGuard full_precision;
  new_bytes_ = 0;
  if (streams_) {
    streams_->join();
  }
  std::vector<Attendee> all;
  comm_->run("a call of the ElasticTrainer", [&](const CallScope& scope) {
    all = exchange(scope, own);
    sum_gradients(scope, all);
    std::set<std::int64_t> requested;
    for (const Attendee& each : all) {
      if (each.request.reason == Request::Reason::Gather) {
        requested.insert(each.request.subject);
      }
    }
    for (const std::int64_t unit : requested) {
      units_->serve(scope, unit, unit == own.subject ? outputs : std::vector<at::Tensor>());
    }
    if (!requested.empty() && !is_in_step_) {
      await_results(comm_->job(), store_.device());
      scope.perform(Operation::barrier());
      ++calls_;
    }
  });
  return all;
}

std::vector<Meetings::Attendee> Meetings::exchange(const CallScope& scope,
                                                   const Request& own) const {
  std::vector<Term> bytes(sizeof own);
  std::memcpy(bytes.data(), &own, sizeof own);
  bytes.insert(bytes.end(), terms_.begin(), terms_.end());
  return c10::fmap(all_gather_values(scope, bytes), [](const std::vector<Term>& row) {
    Attendee attendee{.terms = {row.begin() + sizeof(Request), row.end()}};
    std::memcpy(static_cast<void*>(&attendee.request), row.data(), sizeof(Request));
    return attendee;
  });
}

void Meetings::sum_gradients(const CallScope& scope, const std::vector<Attendee>& all) {
  ShardBatcher batcher;
  CopyBatch copies;
  std::vector<at::Tensor> sent;
  for (std::size_t index = 0; index < terms_.size(); ++index) {
    bool has_term = false;
    bool is_complete = true;
    for (const auto& [request, terms] : all) {
      has_term = has_term || terms[index] == Term::Waiting;
      is_complete = is_complete && (terms[index] == Term::Waiting ||
                                    request.reason == Request::Reason::EndOfRound);
      if (terms[index] == Term::Repeated) {
        is_late_[index] = must_repeat_ = true;
      }
    }
    if (!has_term || !is_complete) {
      continue;
    }
    const ManagedParam& param = store_.params()[index];
    const at::ScalarType dtype = widened(param.parameter.scalar_type());
    at::Tensor term = std::exchange(param.parameter.mutable_grad(), {});
    record_stream(term);
    sent.push_back(term.defined() && !term.is_sparse() ? term : at::Tensor());
    batcher.add(dtype, param.parameter.device(),
                {param.spec, term.defined() ? copies.convert(term, dtype) : term, sum_for(index)});
    terms_[index] = Term::Sent;
  }
  copies.finish();
  for (const ShardBatch& batch : batcher.all()) {
    order_ == Order::OfMicroBatches ? accumulate_coalesced(scope, batch)
                                    : reduce_scatter_coalesced(scope, batch, /*divisor=*/1);
  }
  note_transients(sent);
}

at::Tensor Meetings::sum_for(std::size_t parameter) {
  ManagedParam& param = store_.params()[parameter];
  const bool is_first = !used_[parameter];
  used_[parameter] = true;
  for (Piece& piece : param.pieces) {
    if (!piece.gradient.defined()) {
      piece.gradient = empty_huge_pages({piece.range.size}, param.gradient_options());
    }
  }
  const Range own = param.spec.range(store_.rank());
  if (own.size == 0) {
    return {};
  }
  const Piece& piece = param.piece_with(own);
  const at::Tensor sum = part_of(piece.gradient, piece.range, own);
  return is_first && order_ == Order::OfMicroBatches ? sum.zero_() : sum;
}

}  // namespace isograd::elastic
