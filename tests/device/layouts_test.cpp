// Tensor parallelism, hybrid sharding and sharded pipelines, alone and together, against one
// process on the CPU. Each run accumulates, clips, aborts a step and goes back to a checkpoint.

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/StreamGuard.h>
#include <torch/nn/utils/clip_grad.h>

#include "base/text.h"
#include "device/chain.h"
#include "device/word_model.h"

namespace isograd::testing {
namespace {

constexpr int kPasses = 2;
constexpr double kMaxNorm = 0.5;
/// Enough for one of the model's layers, and not for two.
constexpr std::int64_t kSomeBytes = 100'000;

struct Layout {
  int tensor_ranks = 1;
  /// With none, the model has a `DataParallel` if it has several replicas.
  int stages = 0;
  /// The size of `replicate_group`, if there is one.
  int copies = 0;
  int level = 0;
  std::int64_t keep_bytes = std::int64_t{1} << 30;
};

class LayoutRun {
 public:
  LayoutRun(const Rank& rank, const Layout& layout)
      : rank_(rank),
        data_(rank.world.split(rank.world.rank() % layout.tensor_ranks)),
        model_(layout.tensor_ranks > 1
                   ? std::optional(rank.world.split(rank.world.rank() / layout.tensor_ranks))
                   : std::nullopt),
        plain_(reference_.parameters(), chain_options()) {
    if (layout.stages > 0) {
      make_pipeline(layout);
    } else {
      wrap(layout);
    }
  }

  /// Hardships last as long as the process, and hide races, so only its last steps may have them.
  void train(const std::filesystem::path& checkpoint, bool ends_in_hardships) {
    const ModelHandle model = pipeline_ ? ModelHandle(*pipeline_) : ModelHandle(model_.layers);
    step(0);
    const SaveHandle saving = save_async(checkpoint, {model, optimizer_.get()});
    rig::delay(current_stream(rank_.device));
    step(1);
    saving.wait();
    if (ends_in_hardships) {
      rig::impose_hardships();
    }
    abort_a_step();
    load(checkpoint, {model, optimizer_.get()});
    step(2);

    save(checkpoint, {model});
    const WordModel saved;
    load(checkpoint, {saved.layers});
    for (const int number : {0, 1, 2}) {
      const double norm = clip_reference(number);
      EXPECT_GT(norm, kMaxNorm);
      EXPECT_NEAR(norms_.at(number).item<double>(), norm, 1e-4 * norm) << "in step " << number;
      if (number != 1) {  // The checkpoint has undone that one.
        plain_.step();
      }
    }
    EXPECT_TRUE(are_close(saved.parameters(), reference_.parameters()));
    rank_.world.barrier();
  }

 private:
  void make_optimizer(const std::vector<at::Tensor>& parameters, const Group& owners, int level) {
    if (level == 0) {
      optimizer_ = std::make_unique<torch::optim::SGD>(parameters, chain_options());
    } else {
      optimizer_ = std::make_unique<ShardedOptimizer>(parameters, chain_options(), owners);
    }
  }

  [[nodiscard]] ShardedOptimizer& sharded() const {
    return dynamic_cast<ShardedOptimizer&>(*optimizer_);
  }

  void make_pipeline(const Layout& layout) {
    pipeline_.emplace(
        model_.layers,
        [this](const at::Tensor& logits, const at::Tensor& next) {
          return model_.loss(logits, next);
        },
        data_, PipelineOptions{.stages = layout.stages, .microbatches = 2, .device = rank_.device});
    make_optimizer(pipeline_->parameters(), pipeline_->data_group(), layout.level);
    if (layout.level >= 2) {
      pipeline_->shard(sharded(), layout.level == 3 ? model_.blocks() : WordModel::Modules(),
                       layout.keep_bytes);
    }
    replica_ = pipeline_->replica();
    replicas_ = pipeline_->replicas();
  }

  void wrap(const Layout& layout) {
    model_.layers->to(rank_.device);
    replica_ = data_.rank();
    replicas_ = data_.size();
    DataParallelOptions options{.bucket_bytes = 1000, .overlap = true};
    const int shards = replicas_ / std::max(layout.copies, 1);
    if (layout.copies > 0) {
      options.replicate_group = data_.split(replica_ % shards);
    }
    if (layout.level == 3) {
      options.shard_parameters = model_.blocks();
    }
    make_optimizer(model_.parameters(), data_.split(replica_ / shards), layout.level);
    if (layout.level >= 2) {
      parallel_.emplace(model_.layers, sharded(), options);
    } else if (replicas_ > 1) {
      parallel_.emplace(model_.layers, data_, options);
    }
  }

  /// Each row has a word, and the one to predict.
  static at::Tensor batch(int number, int pass, int replica) {
    const int seed = (100 * number) + (10 * replica) + pass + 1;
    return at::randint(WordModel::kWords, {6, 2}, at::detail::createCPUGenerator(seed), at::kLong);
  }

  void run_pass(int number, int pass) {
    const std::vector<at::Tensor> columns = batch(number, pass, replica_).unbind(1);
    const at::Tensor words = columns[0].contiguous().to(rank_.device);
    const at::Tensor next = columns[1].contiguous().to(rank_.device);
    if (pipeline_) {
      pipeline_->forward_backward(words, next);
    } else {
      model_.loss(model_.logits(words), next).backward();
    }
  }

  void step(int number) {
    optimizer_->zero_grad();
    for (int pass = 0; pass < kPasses; ++pass) {
      run_pass(number, pass);
    }
    const at::Tensor norm =
        pipeline_ ? clip_grad_norm(*pipeline_, kMaxNorm) : clip_grad_norm(model_.layers, kMaxNorm);
    optimizer_->step();
    norms_.push_back(norm);
  }

  void abort_a_step() {
    optimizer_->zero_grad();
    const bool is_culprit = rank_.world.rank() == rank_.world.size() - 1;
    *model_.fails_in_backward = is_culprit;
    if (is_culprit) {
      EXPECT_ANY_THROW(run_pass(0, 0));
    } else {
      EXPECT_THROW(run_pass(0, 0), StepAbortedError);
    }
    *model_.fails_in_backward = false;
  }

  /// Leaves the clipped gradients in the reference, and returns their norm.
  double clip_reference(int number) {
    plain_.zero_grad();
    for (int pass = 0; pass < kPasses; ++pass) {
      for (int replica = 0; replica < replicas_; ++replica) {
        const std::vector<at::Tensor> columns = batch(number, pass, replica).unbind(1);
        (reference_.loss(reference_.logits(columns[0]), columns[1]) / replicas_).backward();
      }
    }
    return torch::nn::utils::clip_grad_norm_(reference_.parameters(), kMaxNorm);
  }

  const Rank& rank_;
  /// The ranks that have the same slices as this one, or would in the same stage.
  const Group data_;
  WordModel model_;
  WordModel reference_;
  torch::optim::SGD plain_;
  std::unique_ptr<torch::optim::Optimizer> optimizer_;
  std::optional<Pipeline> pipeline_;
  std::optional<DataParallel> parallel_;
  int replica_ = 0;
  int replicas_ = 1;
  /// Reading them at once would make the host wait for the device.
  std::vector<at::Tensor> norms_;
};

/// Runs the layouts on the kind of route that is given, but with this many ranks.
void expect_right(Route route, int ranks, const std::vector<Layout>& layouts) {
  route.ranks = ranks;
  if (const std::string obstacle = rig::obstacle(route); !obstacle.empty()) {
    GTEST_SKIP() << obstacle;
  }
  const ScratchFolder folder;
  run_on(route, [&](const Rank& rank) {
    for (const Layout& layout : layouts) {
      SCOPED_TRACE(text(layout.tensor_ranks, " tensor ranks, ", layout.stages, " stages, ",
                        layout.copies, " copies, level ", layout.level));
      c10::StreamGuard guard(rank.new_stream());
      LayoutRun run(rank, layout);
      rank.synchronize();
      guard.reset_stream(rank.new_stream());
      run.train(folder.path() / "checkpoint", &layout == &layouts.back());
    }
  });
}

TEST_P(BetweenRanks, LayoutsOfOneDimensionEqualOneProcess) {
  const int ranks = GetParam().ranks;
  expect_right(GetParam(), ranks,
               {{.stages = 1, .level = 3, .keep_bytes = kSomeBytes}, {.tensor_ranks = ranks}});
}

TEST_P(BetweenRanks, LayoutsOfTwoDimensionsEqualOneProcess) {
  std::vector<Layout> layouts{{.copies = 2, .level = 3}};
  if (GetParam().over == Route::Over::Device) {
    layouts.insert(layouts.end(), {{.copies = 2, .level = 2},
                                   {.stages = 2, .level = 2, .keep_bytes = 0},
                                   {.tensor_ranks = 2, .level = 3}});
  }
  expect_right(GetParam(), 4, layouts);
}

TEST_P(BetweenDevices, LayoutsOfThreeDimensionsEqualOneProcess) {
  expect_right(GetParam(), 8, {{.tensor_ranks = 2, .stages = 2, .level = 3}});
}

}  // namespace
}  // namespace isograd::testing
