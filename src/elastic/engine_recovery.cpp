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

c10::IValue tuple_of(const std::vector<Fields>& list) {
  return c10::ivalue::Tuple::create(c10::fmap(list, to_dict));
}

std::vector<Fields> list_of(const c10::IValue& tuple) {
  return c10::fmap(tuple.toTupleRef().elements(), to_fields);
}

}  // namespace

/// Where a rank stood when the generation failed.
struct Engine::Standing {
  std::int64_t calls = 0;
  std::int64_t updates = 0;
  /// The call of its `last_save_`, or -1.
  std::int64_t save = -1;
  bool has_lost_save = false;
  bool has_state = false;
  bool has_lost_state = false;
  bool is_loading = false;
  bool is_newcomer = false;
};

Fields Engine::snapshot() {
  const auto tuple = [](const auto& list, auto convert) {
    return c10::ivalue::Tuple::create(
        c10::fmap(list, [&](const auto& each) { return c10::IValue(convert(each)); }));
  };
  return {{"steps", steps_},
          {"settings", tuple_of(settings_of(store_.optimizer().view->groups()))},
          {"trainable", tuple(store_.parameters(), std::mem_fn(&at::Tensor::requires_grad))},
          {"updated", tuple(store_.params(), std::mem_fn(&ManagedParam::last_update))},
          {"modes", tuple(program_.modes(), [](bool mode) { return mode; })},
          {"buffers", tuple(buffers_.copy(), std::identity())},
          {"objects", to_dict(program_.state())}};
}

void Engine::restore(const c10::IValue& snapshot) {
  const Fields fields = to_fields(snapshot);
  steps_ = fields.at("steps").toInt();
  for (std::size_t index = 0;
       const c10::IValue& flag : fields.at("trainable").toTupleRef().elements()) {
    store_.parameters()[index++].set_requires_grad(flag.toBool());
  }
  for (std::size_t index = 0;
       const c10::IValue& steps : fields.at("updated").toTupleRef().elements()) {
    store_.params()[index++].last_update = steps.toInt();
  }
  program_.set_modes(
      c10::fmap(fields.at("modes").toTupleRef().elements(), std::mem_fn(&c10::IValue::toBool)));
  if (fields.contains("buffers")) {
    buffers_.assign(c10::fmap(fields.at("buffers").toTupleRef().elements(),
                              [](const c10::IValue& each) { return each.toTensor(); }));
  }
  program_.set_state(to_fields(fields.at("objects")));
  for (std::size_t group = 0; const Fields& settings : list_of(fields.at("settings"))) {
    store_.optimizer().view->set_settings(group++, settings);
  }
}

void Engine::share_initial_state() {
  Communicator& comm = *generations_->comm();
  const bool is_first = comm.info().rank == 0;
  c10::IValue state = is_first ? to_dict(snapshot()) : c10::IValue();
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

bool Engine::recover() {
  const c10::InferenceMode ordinary(false);
  if (!generations_->is_current() && !enter_next_generation()) {
    apply();
    return false;
  }
  if (!recovery_start_) {
    return true;
  }
  const std::shared_ptr<Communicator> comm = generations_->comm();
  const std::vector<Standing> all = align(*comm);
  if (all.empty()) {
    return false;
  }
  begun_call_.reset();
  has_newcomers_ = std::ranges::any_of(all, &Standing::is_newcomer);
  share_state_with_joiners(*comm, all);
  restore_protection(*comm, all);
  comm_ = comm;
  if (units_) {
    units_->publish(comm);
    units_->forget_edits();
  }
  meetings_->set_comm(comm);
  if (program_.on_generation) {
    run_or_fail([&] { program_.on_generation(comm); });
  }
  newcomer_ = newcomer_ ? std::optional(weights_checksum()) : std::nullopt;

  const bool can_save = !loss_ && all[0].save >= 0 && last_save_ &&
                        last_save_->updates == updates_ &&
                        std::ranges::count(all, all[0].save, &Standing::save) == size();
  if (can_save && std::ranges::any_of(all, &Standing::has_lost_save)) {
    repeat_save();
  } else if (last_save_ && last_save_->is_lost) {
    last_save_.reset();
    if (rank() == 0) {
      print_line("A background save was lost with a rank. The earlier checkpoints stay.");
    }
  }
  comm->run(Operation::barrier(), kRecovery);

  const std::chrono::duration<double> took = Clock::now() - *std::exchange(recovery_start_, {});
  if (const std::string changes = generations_->describe_changes();
      rank() == 0 && !changes.empty()) {
    print_line(text(changes, ". ", size(), size() == 1 ? " rank goes" : " ranks go", " on at step ",
                    steps_, ", after ", std::fixed, std::setprecision(3), took.count(),
                    " s of recovery."));
  }
  generations_->announce();
  return true;
}

bool Engine::enter_next_generation() {
  recovery_start_ = recovery_start_.value_or(Clock::now());
  generations_->end();
  meetings_->set_comm(nullptr);
  try {
    if (const std::optional<std::string> failure =
            checkpoint::BackgroundSave::take_latest_failure()) {
      last_save_ ? static_cast<void>(last_save_->is_lost = true) : warn(*failure);
    }
    return generations_->advance(begun_call_.value_or(INT64_MAX));
  } catch (...) {
    fail(std::current_exception());
  }
}

// Between two calls the program may edit the weights. So the pieces of ranks at different points
// must not be mixed.
std::vector<Engine::Standing> Engine::align(Communicator& comm) {
  while (true) {
    std::vector<Standing> all;
    std::string error;
    comm.run(kRecovery, [&](const CallScope& scope) {
      all = all_gather_value(
          scope, Standing{calls_, updates_, last_save_ ? last_save_->call : -1,
                          last_save_ && last_save_->is_lost, has_state_, loss_.has_value(),
                          call_ == Call::Load, newcomer_.has_value()});
      const std::int64_t most = std::ranges::max(all, {}, &Standing::calls).calls;
      error = std::ranges::max(all_gather_text(scope, failed_call_ == most ? last_error_ : ""));
    });
    const std::int64_t most_calls = std::ranges::max(all, {}, &Standing::calls).calls;
    if (updates_ < std::ranges::max(all, {}, &Standing::updates).updates) {
      apply();
    } else if (outcome_ && !outcome_->is_applied) {
      outcome_.reset();
    }
    if (begun_call_ == most_calls) {
      if (!error.empty() && call_ != Call::None) {
        call_error_ = std::make_exception_ptr(StepAbortedError(error));
      }
      return {};
    }
    calls_ = most_calls;  // It has only served another rank's gather, or is new.
    if (std::ranges::count(all, most_calls, &Standing::calls) == std::ssize(all)) {
      return all;
    }
  }
}

void Engine::share_state_with_joiners(Communicator& comm, const std::vector<Standing>& all) {
  const auto donor = std::ranges::find_if(all, &Standing::has_state);
  if (donor == all.end() || std::ranges::all_of(all, &Standing::has_state)) {
    return;
  }
  const auto root = static_cast<int>(donor - all.begin());
  c10::IValue state;
  run_or_fail([&] { state = root == comm.info().rank ? to_dict(snapshot()) : c10::IValue(); });
  comm.run(kRecovery, [&](const CallScope& scope) {
    state = broadcast_value(scope, state, root, store_.device());
  });
  await_results(comm.job(), store_.device());
  if (!has_state_) {
    inherited_ = state.deepcopy();
    run_or_fail([&] { restore(state); });
    updates_ = donor->updates;
    has_state_ = true;
  }
}

void Engine::restore_protection(Communicator& comm, const std::vector<Standing>& all) {
  run_or_fail([&] { store_.pull_states(); });
  store_.lay_out(comm.info().rank, c10::fmap(generations_->members(), [](const Member& each) {
                   return each.host_identity;
                 }));
  if (units_) {
    units_->withdraw();
  }
  const bool was_lost = !has_state_ || std::ranges::any_of(all, &Standing::has_lost_state);
  const std::optional<std::string> missing = was_lost ? "the model" : redistribute(comm, store_);
  if (!missing) {
    return;
  }
  loss_ = text("No rank is left with all of the state of ", *missing, " at step ", steps_, ": ",
               generations_->describe_changes(), ".");
  has_state_ = true;
  if (!options_.checkpoints && std::ranges::none_of(all, &Standing::is_loading)) {
    roll_back();
  }
  store_.make_blank();
}

}  // namespace isograd::elastic
