#include <ATen/ops/scalar_tensor.h>
#include <isograd/elastic.h>
#include <isograd/error.h>
#include <isograd/sharded_optimizer.h>

#include "base/text.h"
#include "data_parallel/modules.h"
#include "elastic/engine.h"
#include "sharding/known_optimizers.h"
#include "sharding/torch_optimizer.h"

namespace isograd {
namespace {

elastic::PlainOptimizer plain_optimizer_of(torch::optim::Optimizer& optimizer) {
  using Kind = elastic::PlainOptimizer::Kind;
  Kind kind = Kind::Unknown;
  if_known(optimizer.defaults(), [&]<typename Algorithm>(Algorithm algorithm) {
    if (typeid(optimizer) == typeid(typename Algorithm::Type)) {
      kind = has_fused_kernels(algorithm.kind) ? Kind::Fused : Kind::PerTensor;
    }
  });
  return {view_of(optimizer), [&optimizer] { optimizer.step(); }, kind};
}

}  // namespace

ElasticTrainer::ElasticTrainer(std::shared_ptr<torch::nn::Module> model,
                               torch::optim::Optimizer& optimizer, const ElasticOptions& options)
    : model_(std::move(model)) {
  if (!model_) {
    throw UsageError("ElasticTrainer got a null module.");
  }
  elastic::Program program{
      .model = model_of(model_),
      .units = locate(model_.get(), options.shard_parameters),
      .optimizer = plain_optimizer_of(optimizer),
      .state =
          [objects = options.state] {
            Fields state;
            for (const auto& [name, object] : objects) {
              state[name] = object.get_();
            }
            return state;
          },
      .set_state =
          [objects = options.state](const Fields& state) {
            for (const auto& [name, object] : objects) {
              object.set_(state.at(name));
            }
          },
      .modes =
          [this] {
            return c10::fmap(model_->modules(),
                             [](const auto& each) { return each->is_training(); });
          },
      .set_modes =
          [this](const std::vector<bool>& modes) {
            for (std::size_t index = 0; const auto& module : model_->modules()) {
              if (const bool mode = modes.at(index++); module->is_training() != mode) {
                module->train(mode);
              }
            }
          },
      .load = [this](const checkpoint::Path& path) { load(path, {.model = *this}); }};
  engine_ = make_process_local<elastic::Engine>(
      std::move(program),
      elastic::EngineOptions{options.microbatches, options.sharding, options.seed,
                             options.checkpoints != nullptr
                                 ? std::optional(*options.checkpoints->steps_)
                                 : std::nullopt,
                             options.init});
  engine_->start();
}

ElasticTrainer::~ElasticTrainer() = default;

at::Tensor ElasticTrainer::step(const LossOf& loss_of, std::optional<double> max_norm) {
  const auto loss = [&](std::int64_t step, std::int64_t index, std::uint64_t /*seed*/) {
    return loss_of(step, index);
  };
  return at::scalar_tensor(engine_->step(loss, max_norm), at::kFloat);
}

std::int64_t ElasticTrainer::steps() const {
  return engine_->steps();
}

int ElasticTrainer::rank() const {
  return engine_->rank();
}

int ElasticTrainer::size() const {
  return engine_->size();
}

Group ElasticTrainer::group() const {
  return Internals::group(engine_->comm());
}

bool should_stop(const ElasticTrainer& trainer) {
  return trainer.engine_->should_stop();
}

ModelHandle::ModelHandle(const ElasticTrainer& trainer)
    : state_(std::make_shared<State>(
          State{.model = model_of(trainer.model_), .keeper = trainer.engine_})) {}

}  // namespace isograd
