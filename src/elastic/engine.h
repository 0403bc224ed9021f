#pragma once

// The trainer of both languages.
//
// The ranks make the same *calls*: steps, saves and loads. A call begins with a meeting, and ends
// with a barrier that a rank enters only when it needs nothing more from the others. So when a
// generation fails, the survivors are at most one call apart, and a rank that is behind can finish
// its call alone. If none is ahead, they repeat the call. A gather outside a step counts as a call.
//
// A step has one more barrier, its *commit*. Before it, the owners and their backups get the final
// gradients; after it, each updates its pieces without communication. If any survivor has updated,
// all can, and do. Otherwise none has changed anything.

#include <isograd/init.h>
#include <isograd/loss.h>

#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/process.h"
#include "checkpoint/state_keeper.h"
#include "elastic/buffers.h"
#include "elastic/generations.h"
#include "elastic/meetings.h"
#include "elastic/shard_store.h"
#include "elastic/units.h"

namespace isograd::elastic {

/// What the engine needs of the user's program.
struct Program {
  std::shared_ptr<const Model> model;
  /// The model's address and its listed modules, for level 3.
  const void* root = nullptr;
  std::vector<UnitSpec> units;
  PlainOptimizer optimizer;
  /// The `state_dict` of each of the objects in `state`, by name, and the way back.
  std::function<Fields()> state;
  std::function<void(const Fields&)> set_state;
  /// Whether each module is in training mode, parents first, and the way back.
  std::function<std::vector<bool>()> modes;
  std::function<void(const std::vector<bool>&)> set_modes;
  /// Whether an exception of `loss_of` asks the process to end, as Ctrl-C does in Python.
  std::function<bool(const std::exception&)> is_interrupt = [](const auto&) { return false; };
  /// A backward pass that C++ starts would leave an exception of Python's pending.
  std::function<void(const at::Tensor&)> backward = [](const at::Tensor& loss) { loss.backward(); };
  /// Calls `load` for the trainer.
  std::function<void(const checkpoint::Path&)> load;
  /// May be null. Collective over each new generation.
  std::function<void(const std::shared_ptr<Communicator>&)> on_generation;
  Rethrow rethrow = nullptr;
};

struct EngineOptions {
  std::int64_t microbatches = 1;
  int sharding = 0;
  std::uint64_t seed = 0;
  std::optional<checkpoint::StepFolders> checkpoints;
  InitOptions init;
};

/// One thread at a time.
class Engine final : public checkpoint::StateKeeper, public std::enable_shared_from_this<Engine> {
 public:
  /// Gets the step, the micro-batch's index, and the seed that LibTorch's generators have got.
  using LossOf = std::function<Loss(std::int64_t, std::int64_t, std::uint64_t)>;

  /// Local. Throws a `UsageError` for what it cannot train, and changes nothing.
  Engine(Program program, EngineOptions options);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine() override;

  /// Starts the job, or joins a running one. A process has one job, so this closes any earlier
  /// engine.
  void start();
  /// Local. Leaves the job. Later calls throw.
  void close();

  double step(const LossOf& loss_of, std::optional<double> max_norm);
  [[nodiscard]] std::int64_t steps() const { return steps_; }
  [[nodiscard]] int rank() const { return store_.rank(); }
  [[nodiscard]] int size() const { return store_.size(); }
  /// That of the last generation that has recovered.
  [[nodiscard]] const std::shared_ptr<Communicator>& comm() const { return comm_; }
  /// Local. Whether any rank had had a request to stop when the last step ended.
  bool should_stop();
  /// Local. The optimizer's state in the form of `Optimizer::states`, if this rank has all of it.
  [[nodiscard]] std::optional<std::vector<Fields>> whole_states();

  void save(const checkpoint::Path& path, checkpoint::TrainingState training,
            const c10::IValue& extra, const c10::IValue& rank_state) override;
  std::shared_ptr<checkpoint::BackgroundSave> save_async(
      const checkpoint::Path& path, checkpoint::TrainingState training, const c10::IValue& extra,
      const c10::IValue& rank_state, std::optional<checkpoint::StepFolders> steps) override;
  checkpoint::Loaded load(const checkpoint::Path& path, checkpoint::TrainingState training,
                          checkpoint::ResizeCheck check_resize) override;
  void save_weights(checkpoint::TrainingState training,
                    c10::function_ref<void(checkpoint::TrainingState)> write) override;

 private:
  enum class Call : std::int64_t { None, Start, Step, Save, Load };
  /// What a step has left to do once it is committed.
  struct Outcome {
    std::vector<bool> used;
    std::vector<at::Tensor> buffers;
    double loss = 0;
    bool should_stop = false;
    bool is_applied = false;
  };
  struct MicroBatchLoss;
  struct Passes;
  struct Standing;
  /// The newest background save, for as long as it could be repeated.
  struct LastSave {
    std::function<std::shared_ptr<checkpoint::BackgroundSave>()> start;
    std::shared_ptr<checkpoint::BackgroundSave> attempt;
    std::int64_t updates = 0;
    /// Which call it was.
    std::int64_t call = 0;
    bool is_lost = false;
  };

  struct LastCheckpoint {
    std::int64_t steps = 0;
    /// Of the tensors of each object in `state`.
    std::map<std::string, std::uint64_t> checksums;
  };

  // engine.cpp: calls, and what becomes of their errors.
  [[nodiscard]] std::vector<std::string> describe() const;
  void check_usable();
  /// A rank that leaves tells the others, who can then finish those calls without it.
  [[nodiscard]] std::int64_t finished_calls() const {
    return calls_ - (failed_call_ == calls_ ? 1 : 0);
  }
  /// Runs `body` on all ranks, again if a generation fails in it. Throws `call_error_` if `body`
  /// has set it.
  void run_call(Call call, std::uint64_t fingerprint, c10::function_ref<void()> body);
  /// Runs `attempt` until it returns. It ends the engine on an error that recovery cannot help.
  void keep_trying(c10::function_ref<void()> attempt);
  /// Returns false if the ranks take in joiners first.
  bool open_call(Call call, std::uint64_t fingerprint);
  std::vector<at::Tensor> fetch(std::size_t unit);
  /// Leaves the job, and throws `error` now and in every later call.
  [[noreturn]] void fail(const std::exception_ptr& error);
  /// Runs a part of the program. An error in it is fatal, unless the generation has failed.
  void run_or_fail(c10::function_ref<void()> action);

  // engine_recovery.cpp
  void share_initial_state();
  /// Collective if the generation has ended. Returns false, with the recovery unfinished, if other
  /// ranks have finished the call that this one has begun. The program must first catch up with
  /// them.
  bool recover();
  /// Returns false in that case too.
  bool enter_next_generation();
  /// Collective. Returns the standings of ranks that are all at one point, or none for a rank that
  /// is behind.
  std::vector<Standing> align(Communicator& comm);
  void share_state_with_joiners(Communicator& comm, const std::vector<Standing>& all);
  void restore_protection(Communicator& comm, const std::vector<Standing>& all);
  /// All that the ranks have in common, apart from the weights and the optimizer's state.
  [[nodiscard]] Fields snapshot();
  /// It leaves alone what `snapshot` lacks.
  void restore(const c10::IValue& snapshot);
  [[nodiscard]] std::uint64_t weights_checksum() const;

  // engine_step.cpp
  Passes run_passes(const LossOf& loss_of);
  void run_microbatch(const LossOf& loss_of, std::int64_t index, bool ends_round, Passes& passes);
  /// Leaves `outcome_` set, or else `call_error_`.
  void prepare(const LossOf& loss_of);
  void apply();

  // engine_checkpoints.cpp
  [[nodiscard]] checkpoint::TrainingState with_ranks(checkpoint::TrainingState training) const;
  [[nodiscard]] checkpoint::TrainingState with_optimizer(checkpoint::TrainingState training);
  c10::IValue wrap_extra(checkpoint::TrainingState& training, const c10::IValue& extra);
  checkpoint::Loaded load_pieces(const checkpoint::Path& path, checkpoint::TrainingState training,
                                 checkpoint::ResizeCheck check_resize);
  /// Ends the engine if going back has not restored `left_out`.
  void check_left_out(const std::vector<at::Tensor>& left_out, const std::string& loss);
  /// Collective. Returns whether there was a checkpoint.
  bool load_latest();
  void roll_back();
  /// For a save or a load of the `objects` in `state`.
  void note_checkpoint(const Fields& objects);
  /// Notes how the program begins the step after a checkpoint, which the checkpoint cannot know.
  void note_step_start();
  void repeat_save();
  /// For `BackgroundSave::set_retry`.
  std::shared_ptr<checkpoint::BackgroundSave> retry_save(std::int64_t call,
                                                         const checkpoint::BackgroundSave& failed);

  const Program program_;
  const EngineOptions options_;
  ShardStore store_;
  Buffers buffers_;
  std::shared_ptr<Units> units_;
  std::optional<Meetings> meetings_;
  std::optional<Generations> generations_;
  std::shared_ptr<Communicator> comm_;
  const Origin origin_;
  std::optional<AtExit> at_exit_;
  std::exception_ptr failure_;

  std::int64_t steps_ = 0;
  /// Unlike `steps_`, these never go back.
  std::int64_t updates_ = 0;
  std::int64_t calls_ = 0;
  /// What `calls_` will be after the call that this rank has begun together with the others.
  std::optional<std::int64_t> begun_call_;
  /// The last call that ended with an error, and its message.
  std::int64_t failed_call_ = -1;
  std::string last_error_;
  Call call_ = Call::None;
  std::exception_ptr call_error_;
  /// An exception of this step that no recovery may swallow.
  std::exception_ptr interrupt_;
  std::optional<Outcome> outcome_;
  /// Those of the running step. Going back to a checkpoint changes them.
  std::vector<Fields> settings_;
  std::optional<double> max_norm_;
  /// By step, what `note_step_start` has found.
  std::map<std::int64_t, c10::IValue> step_starts_;
  /// Set from a save or a load until the next step.
  std::optional<LastCheckpoint> last_checkpoint_;
  bool has_warned_of_state_ = false;
  std::optional<LastSave> last_save_;

  /// Set from the failure of a generation until a later one has recovered.
  std::optional<Clock::time_point> recovery_start_;
  /// False in a joiner until it has been sent the state.
  bool has_state_ = false;
  /// Set while the pieces are no whole state: what has been lost.
  std::optional<std::string> loss_;
  /// Set in a joiner until its first step: the checksum of the weights that it has got.
  std::optional<std::uint64_t> newcomer_;
  /// The snapshot that it has got, for as long.
  std::optional<c10::IValue> inherited_;
  bool has_newcomers_ = false;
  bool is_loading_latest_ = false;
  bool watches_signals_ = false;
  bool should_stop_ = false;
};

}  // namespace isograd::elastic
