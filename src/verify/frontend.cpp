// verify for the modules and optimizers of LibTorch's C++ interface.

#include <isograd/data_parallel.h>
#include <isograd/error.h>
#include <isograd/sync_batch_norm.h>
#include <isograd/verify.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/rnn.h>
#include <torch/optim/sgd.h>

#include "data_parallel/modules.h"
#include "verify/verify.h"

namespace isograd {
namespace {

namespace nn = torch::nn;
using detail::OptimizerFactory;

template <typename... Layers, typename Visit>
void if_one_of(nn::Module& module, Visit visit) {
  ((module.as<Layers>() != nullptr ? visit(*module.as<Layers>()) : void()), ...);
}

class CppModelUnderTest final : public verification::ModelUnderTest {
 public:
  CppModelUnderTest(detail::Candidate candidate, const OptimizerFactory& factory, Group group)
      : candidate_(std::move(candidate)), factory_(factory), group_(std::move(group)) {
    if (!candidate_.module) {
      throw UsageError("verify's factory returned a null module.");
    }
    model_ = model_of(candidate_.module);
    for (const auto& module : candidate_.module->modules()) {
      if (module->as<SyncBatchNorm>() != nullptr) {
        module->eval();
      }
    }
  }

  [[nodiscard]] const Model& model() const override { return *model_; }

  void zero_dropout() override {
    for (const auto& module : candidate_.module->modules()) {
      if_one_of<nn::Dropout, nn::Dropout2d, nn::Dropout3d, nn::AlphaDropout,
                nn::FeatureAlphaDropout>(*module, [](auto& layer) { layer.options.p(0); });
      if_one_of<nn::RNN, nn::LSTM, nn::GRU>(*module,
                                            [](auto& layer) { layer.options_base.dropout(0); });
      if_one_of<nn::MultiheadAttention>(*module, [](auto& layer) { layer.options.dropout(0); });
    }
  }

  void stop_training() override {
    auto spared = candidate_.module->modules();
    std::erase_if(spared, [](const auto& module) {
      bool is_spared = module->named_buffers(/*recurse=*/false).contains("running_mean");
      if_one_of<nn::RNN, nn::LSTM, nn::GRU>(*module, [&](auto&) { is_spared = true; });
      return !is_spared || !module->is_training();
    });
    candidate_.module->eval();
    for (const auto& module : spared) {
      module->train();
    }
  }

  Loss loss(int replica) override { return candidate_.loss(replica); }

  bool step() override {
    if (candidate_.step) {
      optimizer_ = candidate_.step();
    } else {
      DataParallel parallel(candidate_.module, group_);
      parallel.track(loss(group_.rank()).value).backward();
    }
    if (optimizer_ && !factory_) {
      verification::refuse_lone_optimizer();
    }
    for (const auto& module : candidate_.module->modules()) {
      if (module->as<SyncBatchNorm>() != nullptr && module->is_training()) {
        verification::refuse_synchronised_norm();
      }
    }
    return optimizer_ != nullptr;
  }

  void update(const std::vector<at::Tensor>& parameters) override {
    if (!optimizer_) {
      optimizer_ =
          factory_ ? factory_(parameters) : std::make_shared<torch::optim::SGD>(parameters, 1.0);
    }
    if (!optimizer_) {
      throw UsageError("verify's optimizer factory returned null.");
    }
    optimizer_->step();
  }

 private:
  const detail::Candidate candidate_;
  const OptimizerFactory& factory_;
  const Group group_;
  std::unique_ptr<Model> model_;
  std::shared_ptr<torch::optim::Optimizer> optimizer_;
};

}  // namespace

Verification detail::verify(const std::function<Candidate()>& make,
                            const OptimizerFactory& optimizer, const Group& group,
                            bool has_own_step, std::optional<int> replicas,
                            std::optional<double> tolerance) {
  return verification::verify(
      {.make = [&] { return std::make_unique<CppModelUnderTest>(make(), optimizer, group); },
       .has_own_step = has_own_step,
       .replicas = replicas,
       .tolerance = tolerance},
      *Internals::comm(group));
}

}  // namespace isograd
