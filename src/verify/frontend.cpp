// verify for the modules and optimizers of LibTorch's C++ interface.

#include <isograd/data_parallel.h>
#include <isograd/error.h>
#include <isograd/sync_batch_norm.h>
#include <isograd/verify.h>
#include <torch/optim/sgd.h>

#include "data_parallel/modules.h"
#include "verify/verify.h"

namespace isograd {
namespace {

using detail::OptimizerFactory;

class FrontendSpecimen final : public verification::Specimen {
 public:
  FrontendSpecimen(detail::Candidate candidate, const OptimizerFactory& factory, Group group)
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

  void stop_dropout() override {
    auto norms = candidate_.module->modules();
    std::erase_if(norms, [](const auto& module) {
      return !module->is_training() ||
             !module->named_buffers(/*recurse=*/false).contains("running_mean");
    });
    candidate_.module->eval();
    for (const auto& norm : norms) {
      norm->train();
    }
  }

  Loss loss(int replica) override { return candidate_.loss(replica); }

  void step() override {
    if (candidate_.step) {
      optimizer_ = candidate_.step();
    } else {
      DataParallel parallel(candidate_.module, group_);
      parallel.track(loss(group_.rank()).value).backward();
    }
    if (optimizer_ && !factory_) {
      verification::refuse_lone_optimizer();
    }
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
      {.make = [&] { return std::make_unique<FrontendSpecimen>(make(), optimizer, group); },
       .has_own_step = has_own_step,
       .replicas = replicas,
       .tolerance = tolerance},
      *Internals::channel(group));
}

}  // namespace isograd
