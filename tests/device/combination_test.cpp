// Draws combinations of features from seeds, and compares their training on a device with that of
// one process on the CPU. ISOGRAD_FUZZ_ROUNDS sets the number of seeds for each level.

#include <ATen/ATen.h>
#include <torch/nn/utils/clip_grad.h>

#include <random>
#include <stdexcept>

#include "base/settings.h"
#include "base/text.h"
#include "device/chain.h"

namespace isograd::testing {
namespace {

/// The first steps of each half are alike, so that level 3 has scripts to depart from.
constexpr int kDrawnSteps = 12;
constexpr int kStepsAlike = 4;

enum class Surprise : std::uint8_t {
  None,
  ThrowInForward,
  ThrowInBackward,
  Evaluation,
  /// One rank's loss leaves out the last layer.
  ShortLoss,
  /// All ranks skip a layer.
  DroppedLayer,
  Checkpoint,
  BackgroundCheckpoint,
  Last = BackgroundCheckpoint,
};

struct Combination {
  Combination(int level, int seed) : level(level) {
    std::mt19937 random((4 * seed) + level);
    const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
    passes = 1 + below(2);
    uses_no_sync = below(2) == 0;
    counts_samples = below(2) == 0;
    clips = below(2) == 0;
    has_second_model = below(2) == 0;
    has_hardships = seed % 2 == 1;
    options.bucket_bytes = below(2) == 0 ? 1000 : 100'000;
    options.overlap = below(4) != 0;
    options.gradient_as_bucket_view = below(4) != 0;
    if (below(3) == 0) {
      (level == 3 ? options.param_dtype : options.reduce_dtype) = at::kDouble;
    }
    for (int step = 0; step < kDrawnSteps; ++step) {
      const bool is_plain = step % (kDrawnSteps / 2) < kStepsAlike;
      surprises.push_back(is_plain ? 0 : 1 + below(static_cast<int>(Surprise::Last)));
    }
  }

  int level;
  int passes = 1;
  bool uses_no_sync = false;
  bool counts_samples = false;
  bool clips = false;
  bool has_second_model = false;
  bool has_hardships = false;
  DataParallelOptions options;
  std::vector<int> surprises;
};

class CombinedRun {
 public:
  CombinedRun(const Rank& rank, const Combination& plan, std::filesystem::path checkpoint)
      : rank_(rank), plan_(plan), checkpoint_(std::move(checkpoint)) {
    for (int index = 0; index < (plan.has_second_model ? 2 : 1); ++index) {
      trainers_.emplace_back(rank, plan.level, ChainShape(), plan.options);
      references_.push_back(std::make_shared<Chain>(at::kCPU, ChainShape()));
      plain_.push_back(
          std::make_unique<torch::optim::SGD>(references_.back()->parameters(), chain_options()));
    }
  }

  void train() {
    for (step_ = 0; step_ < kDrawnSteps; ++step_) {
      surprise_ = static_cast<Surprise>(plan_.surprises[step_]);
      // The models take turns, as in a GAN.
      for (std::size_t index = 0; index < trainers_.size(); ++index) {
        spring_surprise(trainers_[index]);
        step(trainers_[index]);
        step_reference(*references_[index], *plain_[index]);
      }
    }
    // A rank that has joined updates after each pass that is not under no_sync.
    if (plan_.passes == 1 || plan_.uses_no_sync) {
      go_on_without_rank_zero();
    }
    for (std::size_t index = 0; index < trainers_.size(); ++index) {
      EXPECT_TRUE(are_close(trainers_[index].model->weights(), references_[index]->weights()));
    }
  }

 private:
  void go_on_without_rank_zero() {
    ChainTrainer& trainer = trainers_.front();
    surprise_ = Surprise::None;
    // First enough steps of all ranks for level 3 to have scripts again.
    for (int index = 0; index < kStepsAlike + 2; ++index, ++step_) {
      first_running_rank_ = index < kStepsAlike ? 0 : 1;
      if (rank_.world.rank() >= first_running_rank_) {
        step(trainer);
      }
      step_reference(*references_.front(), *plain_.front());
    }
    trainer.parallel->join([&] { update(trainer); });
  }

  [[nodiscard]] at::Tensor batch(int rank, int pass) const {
    return chain_rows((1000 * step_) + (10 * rank) + pass, plan_.counts_samples ? 2 + rank : 3);
  }

  [[nodiscard]] at::Tensor loss(const Chain& model, at::Tensor input, int rank) const {
    at::Tensor before_last;
    for (int layer = 0; layer < ChainShape().layers; ++layer) {
      if (layer != 1 || surprise_ != Surprise::DroppedLayer) {
        before_last = std::exchange(input, model.apply(layer, input));
      }
    }
    const at::Tensor output = surprise_ == Surprise::ShortLoss && rank == 1 ? before_last : input;
    return (output * output).sum() / (plan_.counts_samples ? 1 : output.size(0));
  }

  void throw_on_last_rank(ChainTrainer& trainer) const {
    const bool is_culprit = rank_.world.rank() == rank_.world.size() - 1;
    const auto fail = [] { throw std::runtime_error("A planted fault."); };
    trainer.optimizer->zero_grad();
    EXPECT_ANY_THROW({
      at::Tensor hidden = batch(0, 0).to(rank_.device);
      for (int layer = 0; layer < ChainShape().layers; ++layer) {
        hidden = trainer.model->apply(layer, hidden);
        if (is_culprit && layer == 1 && surprise_ == Surprise::ThrowInForward && plan_.level == 3) {
          static_cast<void>(
              gathered(*trainer.model->children()[2], [&] { return fail(), hidden; }));
        } else if (is_culprit && layer == 1) {
          hidden.register_hook([=](const at::Tensor&) { fail(); });
        }
      }
      hidden.sum().backward();
    });
  }

  void spring_surprise(ChainTrainer& trainer) const {
    const SaveOptions state{trainer.model, trainer.optimizer.get(), {}, {}, rank_.world};
    if (surprise_ == Surprise::ThrowInForward || surprise_ == Surprise::ThrowInBackward) {
      throw_on_last_rank(trainer);
    } else if (surprise_ == Surprise::Evaluation) {
      const c10::NoGradGuard no_grad;
      static_cast<void>(trainer.model->apply(0, batch(0, 0).to(rank_.device)));
    } else if (surprise_ == Surprise::Checkpoint) {
      save(checkpoint_, state);
      step(trainer);
      load(checkpoint_, {state.model, state.optimizer, state.group});
    } else if (surprise_ == Surprise::BackgroundCheckpoint) {
      const SaveHandle saving = save_async(checkpoint_, state);
      step(trainer);
      saving.wait();
      load(checkpoint_, {state.model, state.optimizer, state.group});
    }
  }

  void step(ChainTrainer& trainer) const {
    trainer.optimizer->zero_grad();
    for (int pass = 0; pass < plan_.passes; ++pass) {
      const at::Tensor rows = batch(rank_.world.rank(), pass).to(rank_.device);
      const auto run_pass = [&] {
        const at::Tensor sum = loss(*trainer.model, rows, rank_.world.rank());
        if (plan_.counts_samples) {
          trainer.parallel->count_samples(rows.size(0));
        }
        sum.backward();
      };
      if (plan_.uses_no_sync && pass + 1 < plan_.passes) {
        const auto no_sync = trainer.parallel->no_sync();
        run_pass();
      } else {
        run_pass();
      }
    }
    update(trainer);
  }

  void update(ChainTrainer& trainer) const {
    if (plan_.clips) {
      clip_grad_norm(trainer.model, 5);
    }
    trainer.optimizer->step();
  }

  void step_reference(const Chain& model, torch::optim::SGD& optimizer) const {
    optimizer.zero_grad();
    at::Tensor sum = at::zeros({});
    std::int64_t rows = 0;
    for (int rank = first_running_rank_; rank < rank_.world.size(); ++rank) {
      for (int pass = 0; pass < plan_.passes; ++pass) {
        sum = sum + loss(model, batch(rank, pass), rank);
        rows += batch(rank, pass).size(0);
      }
    }
    (sum / (plan_.counts_samples ? rows : rank_.world.size() - first_running_rank_)).backward();
    if (plan_.clips) {
      torch::nn::utils::clip_grad_norm_(model.parameters(), 5);
    }
    optimizer.step();
  }

  const Rank& rank_;
  const Combination& plan_;
  const std::filesystem::path checkpoint_;
  std::vector<ChainTrainer> trainers_;
  std::vector<std::shared_ptr<Chain>> references_;
  std::vector<std::unique_ptr<torch::optim::SGD>> plain_;
  int step_ = 0;
  int first_running_rank_ = 0;
  Surprise surprise_ = Surprise::None;
};

TEST_P(BetweenRanks, CombinationsOfFeaturesEqualOneProcess) {
  const int usual = GetParam().over == Route::Over::Device ? 4 : 1;
  const int seeds = std::stoi(variable("ISOGRAD_FUZZ_ROUNDS").value_or(text(usual)));
  for (int draw = 0; draw < 4 * seeds && !HasFailure(); ++draw) {
    const Combination plan(draw % 4, draw / 4);
    SCOPED_TRACE(text("level ", plan.level, ", seed ", draw / 4, ", surprises ",
                      at::ArrayRef(plan.surprises)));
    const ScratchFolder folder;
    run([&](const Rank& rank) {
      if (plan.has_hardships) {
        rig::impose_hardships();
      }
      CombinedRun(rank, plan, folder.path() / "checkpoint").train();
    });
  }
}

}  // namespace
}  // namespace isograd::testing
