#include "dist_autograd/optimizer_spec.h"

#include <isograd/error.h>

#include "base/text.h"
#include "sharding/known_optimizers.h"

namespace isograd {

OptimizerSpec optimizer_spec_of(const optim::OptimizerOptions& options) {
  OptimizerSpec spec;
  if (!if_known(options, [&]<typename Algorithm>(Algorithm algorithm) {
        spec = {algorithm.kind,
                fields_of(static_cast<const typename Algorithm::Options&>(options))};
      })) {
    throw UsageError("The options must be those of SGD, Adam, AdamW, RMSprop or Adagrad.");
  }
  return spec;
}

std::unique_ptr<optim::Optimizer> make_optimizer(const OptimizerSpec& spec,
                                                 const std::vector<at::Tensor>& parameters) {
  std::unique_ptr<optim::Optimizer> optimizer;
  if (!any_known([&]<typename Algorithm>(Algorithm algorithm) {
        if (spec.kind == algorithm.kind) {
          typename Algorithm::Options options(0);
          assign(options, spec.settings);
          optimizer = std::make_unique<typename Algorithm::Type>(distinct(parameters), options);
        }
        return optimizer != nullptr;
      })) {
    throw UsageError(text("LibTorch has no optimizer named ", spec.kind, "."));
  }
  return optimizer;
}

}  // namespace isograd
