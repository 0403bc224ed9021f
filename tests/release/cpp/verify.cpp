#include <memory>
#include <set>
#include <vector>

#include "checks.h"

namespace release {

void check_verify(const isograd::Group& world) {
  using Model = torch::nn::Sequential;
  using Optimizer = std::shared_ptr<torch::optim::Optimizer>;
  using Cause = isograd::Difference::Cause;
  const auto make = [] { return make_model(); };
  const auto loss = [](Model& model, int replica) { return loss_of(model, replica); };
  expect(isograd::verify(make, loss, world).ok());

  const torch::optim::SGDOptions settings(0.5);
  const isograd::VerifyOptions<Model> sharded{
      .step = [&](Model& model) -> Optimizer {
        auto optimizer =
            std::make_shared<isograd::ShardedOptimizer>(model->parameters(), settings, world);
        const isograd::DataParallel parallel(model, *optimizer);
        loss_of(model, world.rank()).backward();
        return optimizer;
      },
      .optimizer = [&](const std::vector<at::Tensor>& parameters) -> Optimizer {
        return std::make_shared<torch::optim::SGD>(parameters, settings);
      },
      .replicas = kRanks,
      .tolerance = 1e-9};
  const isograd::Verification right = isograd::verify(make, loss, world, sharded);
  expect(right.ok() && right.differences.empty() && !right.without_dropout);

  const auto sums = [&](Model& model) -> Optimizer {
    loss_of(model, world.rank()).backward();
    for (const at::Tensor& parameter : model->parameters()) {
      world.all_reduce(parameter.grad());
    }
    return nullptr;
  };
  const isograd::Verification wrong = isograd::verify(make, loss, world, {.step = sums});
  expect(!wrong.ok() && wrong.summary.find("0.weight") != std::string::npos);
  const isograd::Difference& first = wrong.differences.at(0);
  expect(first.name == "0.weight" && first.of == isograd::Difference::Of::Gradient);
  expect(first.cause == Cause::Summed && first.ranks == std::vector{0, 1, 2});
  expect(std::abs(first.error - 2) < 1e-6 && first.message.find(first.name) != std::string::npos);
  const isograd::Difference& last = wrong.differences.back();
  expect(last.of == isograd::Difference::Of::Weight && last.cause == Cause::Gradient);

  const std::set causes = {Cause::Unknown,       Cause::NeverReduced, Cause::Summed,
                           Cause::Scaled,        Cause::RankMissing,  Cause::StageMissing,
                           Cause::UnequalCounts, Cause::NoGradient,   Cause::ExtraGradient,
                           Cause::NotFinite,     Cause::Gradient,     Cause::Update};
  expect(causes.size() == 12);
}

}  // namespace release
