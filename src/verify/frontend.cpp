// verify for the modules and optimizers of LibTorch's C++ interface.

#include <isograd/clipping.h>
#include <isograd/data_parallel.h>
#include <isograd/error.h>
#include <isograd/sync_batch_norm.h>
#include <isograd/verify.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/rnn.h>
#include <torch/optim/sgd.h>

#include <algorithm>

#include "compat/gradient_hooks.h"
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

class CppModelUnderTest final : public verification::ModelUnderTest, GradientListener {
 public:
  CppModelUnderTest(detail::Candidate candidate, const OptimizerFactory& factory, Group group,
                    const detail::VerifySettings& settings)
      : candidate_(std::move(candidate)),
        factory_(factory),
        group_(std::move(group)),
        settings_(settings) {
    if (!candidate_.module) {
      throw UsageError("verify's factory returned a null module.");
    }
    model_ = model_of(candidate_.module);
    parameters_ = model_->tensors().parameters;
    names_ = model_->names().parameters;
    for (const auto& module : candidate_.module->modules()) {
      if (module->as<SyncBatchNorm>() != nullptr) {
        module->eval();
      }
    }
  }

  [[nodiscard]] const Model& model() const override { return *model_; }

  [[nodiscard]] at::Tensor parameter(const std::string& name) const override {
    const auto found = std::ranges::find(names_, name);
    return found != names_.end() ? parameters_[found - names_.begin()] : at::Tensor();
  }

  [[nodiscard]] std::optional<verification::LocalPart> local_part(
      const at::Tensor& /*tensor*/) const override {
    return std::nullopt;
  }

  void watch_gradients(verification::GradientWatcher watcher) override {
    watcher_ = std::move(watcher);
    hooks_.emplace(parameters_, static_cast<GradientListener&>(*this));
  }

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

  Loss loss(int batch) override { return candidate_.loss(batch); }

  verification::StepReport step() override {
    const StepResult result = candidate_.step ? candidate_.step() : default_step();
    optimizer_ = result;  // NOLINT(cppcoreguidelines-slicing): the norm is read below.
    if (optimizer_ && !factory_) {
      verification::refuse_lone_optimizer();
    }
    for (const auto& module : candidate_.module->modules()) {
      if (module->as<SyncBatchNorm>() != nullptr && module->is_training()) {
        verification::refuse_synchronised_norm();
      }
    }
    return {optimizer_ != nullptr, result.norm};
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
  void before_gradient(std::size_t parameter, const at::Tensor& gradient) override {
    if (gradient.defined()) {
      watcher_(names_[parameter], parameters_[parameter]);
    }
  }
  void after_gradient(std::size_t /*parameter*/) override {}

  StepResult default_step() {
    DataParallel parallel(candidate_.module, group_);
    const int count = settings_.microbatches;
    const auto run_microbatch = [&](int index) {
      parallel.track(loss((group_.rank() * count) + index).value.div(count)).backward();
    };
    for (int index = 0; index + 1 < count; ++index) {
      const DataParallel::NoSync accumulating = parallel.no_sync();
      run_microbatch(index);
    }
    run_microbatch(count - 1);
    return {nullptr, settings_.max_norm ? clip_grad_norm(candidate_.module, *settings_.max_norm)
                                        : at::Tensor()};
  }

  const detail::Candidate candidate_;
  const OptimizerFactory& factory_;
  const Group group_;
  const detail::VerifySettings& settings_;
  std::unique_ptr<Model> model_;
  std::vector<at::Tensor> parameters_;
  std::vector<std::string> names_;
  verification::GradientWatcher watcher_;
  std::optional<GradientHooks> hooks_;
  std::shared_ptr<torch::optim::Optimizer> optimizer_;
};

}  // namespace

Verification detail::verify(const std::function<Candidate()>& make,
                            const std::function<Candidate()>& make_parallel,
                            const OptimizerFactory& optimizer, const Group& group,
                            const VerifySettings& settings) {
  const auto factory_of = [&](const std::function<Candidate()>& candidate) {
    return !candidate ? verification::ModelFactory() : [&] {
      return std::make_unique<CppModelUnderTest>(candidate(), optimizer, group, settings);
    };
  };
  return verification::verify({factory_of(make), factory_of(make_parallel), settings},
                              *Internals::comm(group));
}

}  // namespace isograd
