// How a new generation gets one state from what its ranks have kept.

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/hash.h>
#include <isograd/error.h>

#include <algorithm>
#include <iomanip>

#include "base/text.h"
#include "comm/agreement.h"
#include "comm/broadcast.h"
#include "elastic/engine.h"
#include "elastic/redistribution.h"
#include "elastic/values.h"
#include "job/job.h"

namespace isograd::elastic {
namespace {

constexpr const char* kRecovery = "the recovery of the ElasticTrainer";

/// Where a rank stood when the generation failed.
struct Standing {
  std::int64_t calls = 0;
  std::int64_t updates = 0;
  bool has_state = false;
  bool has_lost_state = false;
  bool is_loading = false;
  bool is_newcomer = false;
};

c10::IValue tuple_of(const std::vector<Fields>& list) {
  return c10::ivalue::Tuple::create(c10::fmap(list, to_dict));
}

std::vector<Fields> list_of(const c10::IValue& tuple) {
  return c10::fmap(tuple.toTupleRef().elements(), to_fields);
}

}  // namespace

c10::IValue Engine::snapshot() {
  const auto tuple = [](const auto& list, auto convert) {
    return c10::ivalue::Tuple::create(
        c10::fmap(list, [&](const auto& each) { return c10::IValue(convert(each)); }));
  };
  return to_dict(
      {{"steps", steps_},
       {"settings", tuple_of(settings_of(store_.optimizer().view->groups()))},
       {"trainable", tuple(store_.parameters(), std::mem_fn(&at::Tensor::requires_grad))},
       {"buffers", tuple(buffers_.copy(), std::identity())},
       {"objects", to_dict(program_.state())}});
}

void Engine::restore(const c10::IValue& snapshot) {
  const Fields fields = to_fields(snapshot);
  steps_ = fields.at("steps").toInt();
  for (std::size_t index = 0;
       const c10::IValue& flag : fields.at("trainable").toTupleRef().elements()) {
    store_.parameters()[index++].set_requires_grad(flag.toBool());
  }
  buffers_.assign(c10::fmap(fields.at("buffers").toTupleRef().elements(),
                            [](const c10::IValue& each) { return each.toTensor(); }));
  program_.set_state(to_fields(fields.at("objects")));
  for (std::size_t group = 0; const Fields& settings : list_of(fields.at("settings"))) {
    store_.optimizer().view->set_settings(group++, settings);
  }
}

void Engine::share_initial_state() {
  Communicator& comm = *generations_->comm();
  const bool is_first = comm.info().rank == 0;
  c10::IValue state = is_first ? snapshot() : c10::IValue();
  c10::IValue states = is_first ? tuple_of(store_.optimizer().view->states()) : c10::IValue();
  comm.run("the broadcast of the model", [&](const CallScope& scope) {
    broadcast_coalesced(scope, store_.parameters(), 0, "The broadcast of the model");
    state = broadcast_value(scope, state, 0, store_.device());
    states = broadcast_value(scope, states, 0, store_.device());
  });
  await_results(comm.job(), store_.device());
  if (!is_first) {
    restore(state);
  }
  store_.take_whole(list_of(states));
  has_state_ = true;
}

std::uint64_t Engine::weights_checksum() const {
  std::uint64_t sum = 0;
  for (const at::Tensor& parameter : units_ ? std::vector<at::Tensor>() : store_.parameters()) {
    sum = c10::hash_combine(sum, checksum_in_place(contiguous(parameter)));
  }
  return sum;
}

bool Engine::recover(std::int64_t calls) {
  const c10::InferenceMode ordinary(false);
  if (!generations_->is_current()) {
    recovery_start_ = recovery_start_.value_or(Clock::now());
    generations_->end();
    meetings_->set_comm(nullptr);
    bool has_generation = false;
    try {
      if (const auto failure = checkpoint::BackgroundSave::take_latest_failure();
          failure && rank() == 0) {
        warn(*failure + " The earlier checkpoints stay.");
      }
      has_generation = generations_->advance(calls);
    } catch (...) {
      fail(std::current_exception());
    }
    if (!has_generation) {
      apply();
      return false;
    }
  }
  if (!recovery_start_) {
    return true;
  }
  const std::shared_ptr<Communicator> comm = generations_->comm();
  const std::int64_t most_calls = catch_up(comm);
  comm_ = comm;
  if (units_) {
    units_->publish(comm);
  }
  meetings_->set_comm(comm);
  if (program_.on_generation) {
    run_or_fail([&] { program_.on_generation(comm); });
  }
  newcomer_ = newcomer_ ? std::optional(weights_checksum()) : std::nullopt;
  std::string error;
  comm->run(kRecovery, [&](const CallScope& scope) {
    error = std::ranges::max(all_gather_text(scope, calls_ == most_calls ? last_error_ : ""));
  });

  const std::chrono::duration<double> took = Clock::now() - *std::exchange(recovery_start_, {});
  if (const std::string changes = generations_->describe_changes();
      rank() == 0 && !changes.empty()) {
    print_line(text(changes, ". ", size(), size() == 1 ? " rank goes" : " ranks go", " on at step ",
                    steps_, ", after ", std::fixed, std::setprecision(3), took.count(),
                    " s of recovery."));
  }
  generations_->announce();
  if (most_calls >= calls && !error.empty()) {
    call_error_ = std::make_exception_ptr(StepAbortedError(error));
  }
  return most_calls < calls;
}

std::int64_t Engine::catch_up(const std::shared_ptr<Communicator>& comm) {
  std::vector<Standing> all;
  comm->run(kRecovery, [&](const CallScope& scope) {
    all = all_gather_value(scope, Standing{calls_, updates_, has_state_, loss_.has_value(),
                                           call_ == Call::Load, newcomer_.has_value()});
  });
  const std::int64_t most_calls = std::ranges::max(all, {}, &Standing::calls).calls;
  const std::int64_t most_updates = std::ranges::max(all, {}, &Standing::updates).updates;
  has_newcomers_ = std::ranges::any_of(all, &Standing::is_newcomer);
  if (updates_ < most_updates) {
    apply();
  } else if (outcome_ && !outcome_->is_applied) {
    outcome_.reset();
  }

  const auto donor = std::ranges::find_if(all, &Standing::has_state);
  if (donor != all.end() && !std::ranges::all_of(all, &Standing::has_state)) {
    const auto root = static_cast<int>(donor - all.begin());
    c10::IValue state;
    run_or_fail([&] { state = root == comm->info().rank ? snapshot() : c10::IValue(); });
    comm->run(kRecovery, [&](const CallScope& scope) {
      state = broadcast_value(scope, state, root, store_.device());
    });
    await_results(comm->job(), store_.device());
    if (!has_state_) {
      run_or_fail([&] { restore(state); });
      calls_ = most_calls;
      updates_ = most_updates;
    }
  }

  run_or_fail([&] { store_.pull_states(); });
  store_.lay_out(comm->info().rank, c10::fmap(generations_->members(), [](const Member& each) {
                   return each.host_identity;
                 }));
  if (units_) {
    units_->withdraw();
  }
  has_state_ = has_state_ || donor != all.end();
  const bool was_lost = donor == all.end() || std::ranges::any_of(all, &Standing::has_lost_state);
  const std::optional<std::string> missing = was_lost ? "the model" : redistribute(*comm, store_);
  if (!missing) {
    return most_calls;
  }
  loss_ = text("No rank is left with all of the state of ", *missing, " at step ", steps_, ": ",
               generations_->describe_changes(), ".");
  has_state_ = true;
  if (!options_.checkpoints && std::ranges::none_of(all, &Standing::is_loading)) {
    roll_back();
  }
  store_.make_blank();
  return most_calls;
}

}  // namespace isograd::elastic
