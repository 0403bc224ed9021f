#include "trainer.h"

#include <utility>

namespace bench {

Trainer::Trainer(Workload workload)
    : loss_(std::move(workload.loss)),
      parameters_(workload.model->parameters()),
      steps_by_parameter_(parameters_.size(), steps_) {
  for (const torch::Tensor& parameter : parameters_) {
    averages_.push_back(torch::zeros_like(parameter));
    squares_.push_back(torch::zeros_like(parameter));
  }
}

void Trainer::compute_gradients() {
  for (const torch::Tensor& parameter : parameters_) {
    parameter.mutable_grad().reset();
  }
  loss_().backward();
}

void Trainer::step() {
  compute_gradients();
  const torch::NoGradGuard no_grad;
  steps_.add_(1);
  at::_fused_adamw_(parameters_, gradients(), averages_, squares_, /*max_exp_avg_sqs=*/{},
                    steps_by_parameter_, kLearningRate, /*beta1=*/0.9, /*beta2=*/0.999,
                    /*weight_decay=*/0.01, /*eps=*/1e-8, /*amsgrad=*/false, /*maximize=*/false);
}

std::vector<torch::Tensor> Trainer::gradients() const {
  return c10::fmap(parameters_, [](const torch::Tensor& parameter) { return parameter.grad(); });
}

}  // namespace bench
