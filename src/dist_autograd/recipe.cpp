#include "dist_autograd/recipe.h"

#include <isograd/error.h>

#include "base/text.h"
#include "sharding/known_optimizers.h"

namespace isograd {

OptimizerRecipe recipe_of(const optim::OptimizerOptions& options) {
  OptimizerRecipe recipe;
  if (!if_known(options, [&]<typename Algorithm>(Algorithm algorithm) {
        recipe = {algorithm.kind,
                  fields_of(static_cast<const typename Algorithm::Options&>(options))};
      })) {
    throw UsageError("The options must be those of SGD, Adam, AdamW, RMSprop or Adagrad.");
  }
  return recipe;
}

std::unique_ptr<optim::Optimizer> make_optimizer(const OptimizerRecipe& recipe,
                                                 const std::vector<at::Tensor>& parameters) {
  std::unique_ptr<optim::Optimizer> optimizer;
  if (!any_known([&]<typename Algorithm>(Algorithm algorithm) {
        if (recipe.kind == algorithm.kind) {
          typename Algorithm::Options options(0);
          assign(options, recipe.settings);
          optimizer = std::make_unique<typename Algorithm::Type>(distinct(parameters), options);
        }
        return optimizer != nullptr;
      })) {
    throw UsageError(text("LibTorch has no optimizer named ", recipe.kind, "."));
  }
  return optimizer;
}

}  // namespace isograd
