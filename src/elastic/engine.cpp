#include "elastic/engine.h"

#include <c10/util/ScopeExit.h>
#include <isograd/error.h>

#include <algorithm>
#include <array>

#include "base/interrupt.h"
#include "base/stop_request.h"
#include "base/text.h"
#include "device/errors.h"
#include "elastic/redistribution.h"
#include "elastic/values.h"
#include "job/job.h"

namespace isograd::elastic {
namespace {

/// Rises when the messages between the ranks change.
constexpr int kProtocolVersion = 1;
/// How often a call is repeated after failures that no lost rank explains.
constexpr int kMostRepeats = 3;
constexpr std::int64_t kMostMicroBatches = 1 << 20;

/// The engine that is in a job.
Engine* running = nullptr;

std::string text_of(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& caught) {
    return message_of(caught);
  } catch (...) {
    return "An unknown exception was thrown.";
  }
}

}  // namespace

Engine::Engine(Program program, EngineOptions options)
    : program_(std::move(program)),
      options_(std::move(options)),
      store_(*program_.model, program_.optimizer, options_.sharding),
      buffers_(*program_.model) {
  if (options_.microbatches < 1 || options_.microbatches > kMostMicroBatches) {
    throw UsageError(text("ElasticTrainer got ", options_.microbatches,
                          " micro-batches, but takes from 1 to ", kMostMicroBatches, "."));
  }
  if (options_.sharding == 3) {
    units_ = std::make_shared<Units>(
        store_, *program_.model, program_.units, program_.root,
        [this](std::size_t unit) { return fetch(unit); }, program_.rethrow);
  } else if (!program_.units.empty()) {
    throw UsageError("ElasticTrainer takes shard_parameters only with a sharding of 3.");
  }
  // Finds what could not be sent, before any rank depends on it.
  Tensors ignored;
  Form::of(to_dict(program_.state()), ignored);
}

Engine::~Engine() {
  close();
  if (units_) {
    units_->detach();
  }
}

std::vector<std::string> Engine::describe() const {
  std::vector<std::string> lines{
      text("version ", kProtocolVersion, " of the trainer"),
      text(options_.microbatches, " micro-batches"), text("the seed ", options_.seed),
      options_.checkpoints ? "a CheckpointManager" : "no CheckpointManager"};
  std::ranges::move(store_.describe(), std::back_inserter(lines));
  for (const std::string& name : buffers_.names()) {
    lines.push_back("the buffer " + name);
  }
  for (const auto& [name, value] : program_.state()) {
    lines.push_back(text("'", name, "' in its state"));
  }
  if (units_) {
    std::ranges::move(units_->describe(), std::back_inserter(lines));
  }
  return lines;
}

void Engine::start() {
  if (running != nullptr && running->origin_.is_this_process()) {
    running->close();
  }
  generations_.emplace(options_.init, describe());
  running = this;
  at_exit_.emplace([this] {
    failure_ = std::make_exception_ptr(UsageError("The process is ending."));
    generations_->leave(finished_calls());
  });
  recovery_start_ = Clock::now();
  const bool is_founder = generations_->comm() != nullptr;
  try {
    if (is_founder) {
      share_initial_state();
    } else {
      newcomer_ = 0;
      store_.optimizer().view->set_states(std::vector<Fields>(store_.state_order().size()));
    }
    if (units_) {
      units_->seal();
    }
    meetings_.emplace(store_, units_.get(), calls_, program_.rethrow);
    if (is_founder) {
      run_call(Call::Start, 0, [&] {
        loss_ ? roll_back() : static_cast<void>(load_latest());
        comm_->run(Operation::barrier(), "the start of the ElasticTrainer");
      });
    } else {
      keep_trying([&] { recover(); });
    }
  } catch (...) {
    fail(std::current_exception());
  }
}

void Engine::close() {
  if (!failure_) {
    failure_ = std::make_exception_ptr(UsageError(
        "This ElasticTrainer has ended, because the process has made another. It can have one."));
  }
  running = running == this ? nullptr : running;
  at_exit_.reset();
  if (generations_) {
    try {
      // The others would take this rank's leaving for a failure of the save.
      checkpoint::BackgroundSave::await_latest();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the user has interrupted the wait.
    }
    generations_->leave(finished_calls());
  }
  meetings_.reset();
  last_save_.reset();
}

void Engine::fail(const std::exception_ptr& error) {
  if (!failure_) {
    failure_ = error;
    generations_->end();
    close();
  }
  std::rethrow_exception(error);
}

void Engine::run_or_fail(c10::function_ref<void()> action) {
  try {
    action();
  } catch (...) {
    if (const std::shared_ptr<Communicator>& comm = generations_->comm()) {
      comm->job().status().check();
    }
    fail(std::current_exception());
  }
}

void Engine::check_usable() {
  check_origin(origin_);
  if (failure_) {
    std::rethrow_exception(failure_);
  }
  if (call_ != Call::None) {
    throw UsageError("The ElasticTrainer cannot step, save or load from inside one of its calls.");
  }
  if (units_ && units_->is_in_use()) {
    throw UsageError(
        "The ElasticTrainer cannot step, save or load while weights are gathered. Leave `gathered` "
        "first.");
  }
}

void Engine::keep_trying(c10::function_ref<void()> attempt) {
  const int earlier = interruptions();
  generations_->set_busy(true);
  const auto relax = c10::make_scope_exit([&] { generations_->set_busy(false); });
  std::size_t losses = generations_->losses();
  for (int repeats = 0;; ++repeats) {
    bool may_recover = true;
    std::exception_ptr error;
    try {
      attempt();
      return;
    } catch (const PeerError&) {
      error = std::current_exception();
    } catch (const Error& other) {
      error = std::current_exception();
      const bool is_mismatch = dynamic_cast<const MismatchError*>(&other) != nullptr;
      const bool has_ended_job =
          is_mismatch || dynamic_cast<const TimeoutError*>(&other) != nullptr;
      if (!has_ended_job && interruptions() == earlier) {
        throw;
      }
      // A joiner that does not fit in must not end the job. It leaves, and the others go on.
      may_recover = has_newcomers_ && !newcomer_;
      if (has_ended_job && !has_newcomers_ && !newcomer_) {
        generations_->condemn({is_mismatch ? Fault::Mismatch : Fault::Timeout, other.what()});
      }
    }
    if (interrupt_) {
      fail(interrupt_);
    }
    repeats = std::exchange(losses, generations_->losses()) == generations_->losses() ? repeats : 0;
    if (failure_ || !may_recover || interruptions() != earlier || repeats >= kMostRepeats) {
      fail(error);
    }
    generations_->end();
  }
}

void Engine::run_call(Call call, std::uint64_t fingerprint, c10::function_ref<void()> body) {
  call_ = call;
  try {
    keep_trying([&] {
      while (recover()) {
        if (open_call(call, fingerprint)) {
          begun_call_ = calls_ + 1;
          body();
          return;
        }
      }
    });
  } catch (...) {
    call_error_ = std::current_exception();
    // The errors of saves and loads are agreed on. Of this one the others hear in a recovery.
    if (call == Call::Step) {
      generations_->end();
    }
  }
  call_ = Call::None;
  begun_call_.reset();
  ++calls_;
  if (call_error_) {
    failed_call_ = calls_;
    last_error_ = text_of(call_error_);
    std::rethrow_exception(std::exchange(call_error_, nullptr));
  }
}

bool Engine::open_call(Call call, std::uint64_t fingerprint) {
  if (call == Call::Step) {
    generations_->go_on();
  }
  fingerprint += units_ ? units_->edits() : 0;
  const std::vector<Request> all =
      meetings_->await_all({Request::Reason::Call, static_cast<std::int64_t>(call), fingerprint,
                            generations_->has_waiting_joiner() ? 1 : 0});
  for (const Request& other : all) {
    static constexpr std::array kNames{"", "the constructor", "step", "save", "load"};
    const auto rank = &other - all.data();
    if (other.subject != all[0].subject) {
      comm_->job().fail(Fault::Mismatch,
                        text("The ElasticTrainer's calls differ between ranks: rank 0 is in ",
                             kNames.at(all[0].subject), ", rank ", rank, " in ",
                             kNames.at(other.subject), ". Make each of them on every rank."));
    }
    // The weights and the settings are about to be replaced if some have been lost.
    if (other.fingerprint != all[0].fingerprint && !loss_) {
      comm_->job().fail(
          Fault::Mismatch,
          text("Ranks 0 and ", rank, " begin step ", steps_,
               " with different weights or settings of the optimizer. Make any edit on "
               "every rank, step the scheduler on all, and put it into `state`."));
    }
  }
  if (units_) {
    units_->forget_edits();
  }
  newcomer_.reset();
  has_newcomers_ = false;
  // A joiner must start where the program's next line is the call of `step`.
  const auto sponsor = std::ranges::find_if(all, &Request::flag);
  if (sponsor == all.end() || call != Call::Step || outcome_) {
    return true;
  }
  // The save in flight would not survive the generation.
  checkpoint::BackgroundSave::await_latest();
  comm_->run(Operation::barrier(), "the admission of a joiner");
  if (sponsor - all.begin() == rank()) {
    generations_->admit_waiting();
  }
  generations_->await_change();
  generations_->end();
  return false;
}

std::vector<at::Tensor> Engine::fetch(std::size_t unit) {
  if (failure_) {
    std::rethrow_exception(failure_);
  }
  if (call_ == Call::Step) {
    std::vector<at::Tensor> weights = units_->allocate(unit);
    meetings_->gather(unit, weights);
    return weights;
  }
  if (call_ != Call::None) {
    throw UsageError("The objects in an ElasticTrainer's `state` cannot use sharded weights.");
  }
  std::vector<at::Tensor> weights;
  const auto end = c10::make_scope_exit([&] { begun_call_.reset(); });
  keep_trying([&] {
    if (!recover()) {
      ++calls_;
      return;
    }
    if (loss_) {
      throw UsageError(*loss_ + " The next step goes back to a checkpoint.");
    }
    weights = units_->allocate(unit);
    begun_call_ = calls_ + 1;
    meetings_->gather(unit, weights);
  });
  return weights;
}

bool Engine::should_stop() {
  watches_signals_ = true;
  has_stop_request();
  return should_stop_;
}

}  // namespace isograd::elastic
