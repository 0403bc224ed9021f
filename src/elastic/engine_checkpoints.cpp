// A trainer's checkpoint is an ordinary one. Its `extra` is a dict of the program's own, and of the
// trainer's `steps` and `state`.

#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>
#include <isograd/error.h>

#include <algorithm>

#include "base/text.h"
#include "checkpoint/folder.h"
#include "comm/agreement.h"
#include "elastic/engine.h"
#include "elastic/redistribution.h"
#include "elastic/values.h"
#include "gradients/replicas.h"
#include "job/job.h"
#include "sharding/fields.h"

namespace isograd::elastic {
namespace {

using checkpoint::BackgroundSave;
using checkpoint::Path;
using checkpoint::TrainingState;

constexpr const char* kTrainerKey = "isograd.ElasticTrainer";
constexpr const char* kNeedsFrozenWeights =
    "At level 3 an ElasticTrainer may lose frozen weights too, so the checkpoints that it goes "
    "back to need them. Leave exclude_frozen out.";
/// For how many checkpoints the start of the next step is remembered.
constexpr std::size_t kMostStepStarts = 8;

/// The state of `range` in the form of `Optimizer::states`.
Fields state_of(ShardStore& store, ManagedParam& param, Range range) {
  const Piece& piece = param.piece_with(range);
  Fields state = piece.state;
  for (auto& [name, value] : state) {
    if (value.isTensor() && store.is_range_field(name)) {
      const at::Tensor part = part_of(value.toTensor(), piece.range, range);
      value = range.size == param.spec.count ? flat_view(part, 0, param.parameter.sizes()) : part;
    }
  }
  return state;
}

/// The owners' pieces as a sharded optimizer.
class OwnedState final : public Optimizer {
 public:
  OwnedState(ShardStore& store, std::shared_ptr<Communicator> comm)
      : store_(store), outer_(*store.optimizer().view), comm_(std::move(comm)) {
    for (const ManagedParam& param : store.params()) {
      entries_.push_back(add_to_layout(param.parameter, {.states = {{this, {comm_, param.spec}}}}));
    }
  }

  [[nodiscard]] std::string kind() const override { return outer_.kind(); }
  [[nodiscard]] std::vector<ParamGroup> groups() const override { return outer_.groups(); }
  void set_settings(std::size_t group, const Fields& settings) override {
    outer_.set_settings(group, settings);
  }
  [[nodiscard]] std::shared_ptr<Communicator> comm() const override { return comm_; }

  [[nodiscard]] std::vector<Fields> states() const override {
    return c10::fmap(store_.state_order(), [&](std::size_t index) {
      ManagedParam& param = store_.params()[index];
      const Range own = param.spec.range(store_.rank());
      return own.size > 0 ? state_of(store_, param, own) : Fields();
    });
  }

  /// It drops the backups, which are then out of date.
  void set_states(std::vector<Fields> states) override {
    for (ManagedParam& param : store_.params()) {
      const Range own = param.spec.range(store_.rank());
      param.pieces = own.size > 0 ? std::vector{Piece{own, param.piece_with(own).weights}}
                                  : std::vector<Piece>();
    }
    for (auto state = states.begin(); const std::size_t index : store_.state_order()) {
      for (Piece& piece : store_.params()[index].pieces) {
        piece.state = store_.as_piece_state(store_.params()[index], std::move(*state));
      }
      ++state;
    }
  }

 private:
  ShardStore& store_;
  Optimizer& outer_;
  const std::shared_ptr<Communicator> comm_;
  std::vector<LayoutEntry> entries_;
};

/// Takes the trainer's part out of `extra`. Nothing if no trainer has saved it.
std::optional<Fields> unwrap(c10::IValue& extra) {
  if (!extra.isGenericDict() || !extra.toGenericDict().contains(kTrainerKey)) {
    return std::nullopt;
  }
  const Fields fields = to_fields(extra);
  extra = fields.at("extra");
  return to_fields(fields.at(kTrainerKey));
}

/// By name, for those of the `objects` that have tensors.
std::map<std::string, std::uint64_t> checksums_of(const Fields& objects) {
  std::map<std::string, std::uint64_t> checksums;
  for (const auto& [name, object] : objects) {
    Tensors tensors;
    Form::of(object, tensors);
    for (const auto& [place, tensor] : tensors) {
      checksums[name] = c10::hash_combine(checksums[name], checksum(tensor));
    }
  }
  return checksums;
}

void refuse_optimizer(const TrainingState& training) {
  if (training.optimizer || training.given_comm) {
    throw UsageError("An ElasticTrainer has its optimizer and its ranks. Leave both out.");
  }
}

}  // namespace

std::optional<std::vector<Fields>> Engine::whole_states() {
  if (loss_ || (store_.level() > 0 && size() > 1)) {
    return std::nullopt;
  }
  store_.pull_states();
  return c10::fmap(store_.state_order(), [&](std::size_t index) {
    ManagedParam& param = store_.params()[index];
    return param.spec.count > 0 ? state_of(store_, param, {0, param.spec.count}) : Fields();
  });
}

TrainingState Engine::with_ranks(TrainingState training) const {
  training.given_comm = comm_;
  training.takes_lock_over = generations_->has_dropped_any();
  return training;
}

TrainingState Engine::with_optimizer(TrainingState training) {
  run_or_fail([&] { store_.pull_states(); });
  training.optimizer = std::make_shared<OwnedState>(store_, comm_);
  return training;
}

c10::IValue Engine::wrap_extra(TrainingState& training, const c10::IValue& extra) {
  try {
    const Fields objects = program_.state();
    note_checkpoint(objects);
    return to_dict({{kTrainerKey, to_dict({{"steps", steps_}, {"state", to_dict(objects)}})},
                    {"extra", extra}});
  } catch (const std::exception&) {
    training.failure = std::current_exception();
    return {};
  }
}

// Until its first step a joiner runs lines of the program that the others have long passed. It
// skips their saves and loads.
void Engine::save_weights(TrainingState training, c10::function_ref<void(TrainingState)> write) {
  check_usable();
  refuse_optimizer(training);
  if (newcomer_) {
    return;
  }
  run_call(Call::Save, 0, [&] {
    if (loss_) {
      call_error_ = std::make_exception_ptr(
          PeerError(*loss_ + " Nothing has been saved. The next step goes back to a checkpoint."));
      return;
    }
    write(with_ranks(training));
  });
}

void Engine::save(const Path& path, TrainingState training, const c10::IValue& extra,
                  const c10::IValue& rank_state) {
  save_weights(std::move(training), [&](TrainingState with_comm) {
    TrainingState completed = with_optimizer(std::move(with_comm));
    const c10::IValue wrapped = wrap_extra(completed, extra);
    checkpoint::save(path, std::move(completed), wrapped, rank_state);
  });
}

std::shared_ptr<BackgroundSave> Engine::save_async(const Path& path, TrainingState training,
                                                   const c10::IValue& extra,
                                                   const c10::IValue& rank_state,
                                                   std::optional<checkpoint::StepFolders> steps) {
  check_usable();
  refuse_optimizer(training);
  if (newcomer_) {
    return BackgroundSave::ended(nullptr);
  }
  if (steps && options_.checkpoints && units_ &&
      std::ranges::any_of(*training.model, &checkpoint::ModelEntry::is_left_out)) {
    throw UsageError(kNeedsFrozenWeights);
  }
  const auto start = [=, this] {
    TrainingState completed = with_optimizer(with_ranks(training));
    const c10::IValue wrapped = wrap_extra(completed, extra);
    return checkpoint::save_async(path, std::move(completed), wrapped, rank_state, steps);
  };
  std::shared_ptr<BackgroundSave> save;
  run_call(Call::Save, 0, [&] { save = loss_ ? nullptr : start(); });
  last_save_ = LastSave{start, save, updates_, calls_, /*is_lost=*/!save};
  if (!save) {
    save = last_save_->attempt = BackgroundSave::ended(
        std::make_exception_ptr(PeerError(text("The save to ", path, " was lost with a rank."))));
  }
  if (loss_ && rank() == 0) {
    warn(text(*loss_, " Nothing is saved to ", path, "."));
  }
  save->set_retry([weak = weak_from_this(), call = calls_](const BackgroundSave& failed) {
    const std::shared_ptr<Engine> engine = weak.lock();
    return engine ? engine->retry_save(call, failed) : nullptr;
  });
  return save;
}

void Engine::repeat_save() {
  try {
    last_save_->attempt = last_save_->start();
  } catch (const Error& error) {
    comm_->job().status().check();
    warn(text("A background save could not be repeated. ", error.what()));
    last_save_->attempt = BackgroundSave::ended(std::current_exception());
  }
  last_save_->is_lost = false;
}

std::shared_ptr<BackgroundSave> Engine::retry_save(std::int64_t call,
                                                   const BackgroundSave& failed) {
  const auto is_last = [&] { return !failure_ && last_save_ && last_save_->call == call; };
  if (is_last() && last_save_->attempt.get() == &failed && call_ == Call::None) {
    last_save_->is_lost = true;
    keep_trying([&] { recover(); });
  }
  return is_last() && last_save_->attempt.get() != &failed ? last_save_->attempt : nullptr;
}

checkpoint::Loaded Engine::load(const Path& path, TrainingState training,
                                checkpoint::ResizeCheck check_resize) {
  if (is_loading_latest_) {
    return load_pieces(path, std::move(training), check_resize);
  }
  check_usable();
  refuse_optimizer(training);
  checkpoint::Loaded loaded;
  if (newcomer_) {
    loaded = checkpoint::load(path, {}, check_resize);
    unwrap(loaded.extra);
    return loaded;
  }
  run_call(Call::Load, 0, [&] {
    if (rank() == 0 && generations_->has_dropped_any()) {
      checkpoint::FolderLock::revoke(checkpoint::checked_path(path));
    }
    loaded = load_pieces(path, training, check_resize);
    // No rank may count on this load before all have their pieces.
    comm_->run(Operation::barrier(), "load");
  });
  return loaded;
}

checkpoint::Loaded Engine::load_pieces(const Path& path, TrainingState training,
                                       checkpoint::ResizeCheck check_resize) {
  all_or_none(*comm_, "load the checkpoint", [&] {
    checkpoint::Loaded found = checkpoint::load(path, {}, check_resize);
    const std::optional<Fields> own = unwrap(found.extra);
    if (!own && is_loading_latest_) {
      throw UsageError(text(path,
                            " does not say at which step it was saved. Give the trainer's "
                            "CheckpointManager the trainer to save, and not its model."));
    }
    if (!found.has_optimizer) {
      throw UsageError(text(path,
                            " has no optimizer's state. Load it into the model before making "
                            "the ElasticTrainer."));
    }
    if (own) {
      const Fields saved = to_fields(own->at("state"));
      for (const auto& [name, value] : program_.state()) {
        if (!saved.contains(name)) {
          throw UsageError(text("The trainer has '", name, "' in its state, but ", path,
                                " was saved without it."));
        }
      }
    }
  });
  const std::optional<std::string> earlier_loss =
      std::exchange(loss_, loss_.value_or("A rank was lost while a checkpoint was loaded."));
  checkpoint::Loaded loaded;
  std::exception_ptr refusal;
  try {
    const auto protect =
        c10::make_scope_exit([&] { units_ ? units_->set_writable(false) : void(); });
    if (units_) {
      units_->set_writable(true);
    }
    loaded = checkpoint::load(path, with_optimizer(with_ranks(std::move(training))), check_resize);
  } catch (const PeerError&) {
    throw;
  } catch (const Error&) {
    if (earlier_loss || comm_->job().status().failed()) {
      throw;
    }
    refusal =
        std::current_exception();  // It has changed nothing, but may have dropped the backups.
  }
  last_save_.reset();
  if (const std::optional<Fields> own = unwrap(loaded.extra)) {
    steps_ = own->at("steps").toInt();
    run_or_fail([&] { program_.set_state(to_fields(own->at("state"))); });
  }
  if (earlier_loss) {
    check_left_out(loaded.left_out, *earlier_loss);
  }
  for (ManagedParam& param : store_.params()) {
    param.last_update = std::min(param.last_update, steps_);
  }
  run_or_fail([&] { note_checkpoint(program_.state()); });
  redistribute(*comm_, store_);
  loss_.reset();
  if (units_) {
    units_->publish(comm_);
  }
  if (refusal) {
    std::rethrow_exception(refusal);
  }
  return loaded;
}

void Engine::check_left_out(const std::vector<at::Tensor>& left_out, const std::string& loss) {
  if (units_ && !left_out.empty()) {
    fail(std::make_exception_ptr(PeerError(text(loss, " ", kNeedsFrozenWeights))));
  }
  for (const ManagedParam& param : store_.params()) {
    const auto is_this = [&](const at::Tensor& each) { return each.is_same(param.parameter); };
    if (param.last_update > steps_ && std::ranges::any_of(left_out, is_this)) {
      fail(std::make_exception_ptr(PeerError(
          text(loss, " The checkpoint of step ", steps_,
               " was saved with exclude_frozen, and so lacks ", param.name,
               ", which has been trained since. Start the job again: it resumes from there."))));
    }
  }
}

bool Engine::load_latest() {
  if (!options_.checkpoints) {
    return false;
  }
  std::optional<Path> path;
  run_or_fail([&] {
    if (rank() == 0 && generations_->has_dropped_any()) {
      options_.checkpoints->revoke_locks();
    }
    path = options_.checkpoints->latest(comm_);
    if (path) {
      is_loading_latest_ = true;
      const auto end = c10::make_scope_exit([&] { is_loading_latest_ = false; });
      program_.load(*path);
    }
  });
  return path.has_value();
}

void Engine::note_checkpoint(const Fields& objects) {
  if (options_.checkpoints) {
    last_checkpoint_ = {steps_, checksums_of(objects)};
  }
}

void Engine::note_step_start() {
  const std::optional<LastCheckpoint> last = std::exchange(last_checkpoint_, std::nullopt);
  if (!last || last->steps != steps_ || loss_) {
    return;
  }
  Fields start = snapshot();
  start.erase("buffers");
  start["max_norm"] = max_norm_;
  // An object with tensors may be large, so for that the checkpoint's state must do.
  Fields objects = to_fields(start.at("objects"));
  for (const auto& [name, checksum] : checksums_of(objects)) {
    objects.erase(name);
    const auto saved = last->checksums.find(name);
    if ((saved == last->checksums.end() || saved->second != checksum) && rank() == 0 &&
        !std::exchange(has_warned_of_state_, true)) {
      warn(text("The tensors of '", name, "' in the ElasticTrainer's state have changed between a ",
                "checkpoint and the next step. Going back to it would lose that change. Make it ",
                "after the step and before the save."));
    }
  }
  start["objects"] = to_dict(objects);
  step_starts_[steps_] = to_dict(start);
  if (step_starts_.size() > kMostStepStarts) {
    step_starts_.erase(step_starts_.begin());
  }
}

void Engine::roll_back() {
  const std::string loss = *loss_;
  if (!load_latest()) {
    fail(std::make_exception_ptr(PeerError(
        loss + (options_.checkpoints ? " The CheckpointManager has no checkpoint to go back to."
                                     : " Give the ElasticTrainer a CheckpointManager, so that it "
                                       "can go back to a checkpoint."))));
  }
  // The state is not whole before the step's start is back too.
  loss_ = loss;
  const auto known = step_starts_.find(steps_);
  c10::IValue start;
  comm_->run("load", [&](const CallScope& scope) {
    const std::vector<char> knows =
        all_gather_value(scope, static_cast<char>(known != step_starts_.end()));
    if (const auto first = std::ranges::find(knows, 1); first != knows.end()) {
      start = broadcast_value(scope, known != step_starts_.end() ? known->second : c10::IValue(),
                              static_cast<int>(first - knows.begin()), store_.device());
    }
  });
  run_or_fail([&] {
    if (!start.isNone()) {
      Fields fields = to_fields(start);
      Fields objects = to_fields(fields.at("objects"));
      objects.merge(program_.state());
      fields["objects"] = to_dict(objects);
      restore(to_dict(fields));
      max_norm_ = fields.at("max_norm").toOptional<double>();
    }
    settings_ = store_.checked_settings(*program_.model);
  });
  loss_.reset();
  if (rank() == 0) {
    print_line(text(loss, " The job has gone back to the checkpoint of step ", steps_, "."));
  }
}

}  // namespace isograd::elastic
