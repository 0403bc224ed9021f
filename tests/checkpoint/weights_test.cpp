#include <isograd/checkpoint.h>
#include <torch/utils.h>

#include "checkpoint/export.h"
#include "checkpoint/trainer.h"
#include "support/ranks.h"

namespace isograd::testing {
namespace {

TEST(CheckpointWeights, LoadsSafetensorsAtEveryLevel) {
  const ScratchFolder scratch;
  const std::filesystem::path shards = scratch.path() / "shards";
  const std::filesystem::path file = scratch.path() / "weights.safetensors";
  run_ranks({.size = 3}, [&](const Group& world) {
    Trainer reference;
    reference.step(0);
    if (world.rank() == 0) {
      save(scratch.path() / "checkpoint", {.model = reference.model});
      checkpoint::export_model(scratch.path() / "checkpoint", shards, {.max_shard_bytes = 1000});
      checkpoint::export_model(scratch.path() / "checkpoint", file, {.dtype = "float32"});
    }
    world.barrier();
    for (int level = 0; level < 4; ++level) {
      const Trainer trainer(world, level);
      EXPECT_TRUE(load(file, {.model = trainer.model}).isNone());
      EXPECT_TRUE(trainer.weights().equal(reference.weights().to(at::kFloat).to(at::kDouble)));
      load(shards, {.model = trainer.model});
      EXPECT_TRUE(trainer.weights().equal(reference.weights()));
    }
  });
}

TEST(CheckpointWeights, LeavesFrozenOnesOutAndAlone) {
  const ScratchFolder scratch;
  const auto saved = fixture_model();
  saved->named_parameters()["head.bias"].set_requires_grad(true);
  saved->named_parameters()["head.weight"].set_requires_grad(false);
  save(scratch.path(), {.model = saved, .exclude_frozen = true});

  const auto model = fixture_model();
  const torch::NoGradGuard no_grad;
  for (const at::Tensor& parameter : model->parameters()) {
    parameter.fill_(5);
  }
  load(scratch.path(), {.model = model});
  EXPECT_TRUE(model->named_parameters()["head.bias"].eq(-1).all().item<bool>());
  EXPECT_TRUE(model->named_parameters()["head.weight"].eq(5).all().item<bool>());
}

}  // namespace
}  // namespace isograd::testing
