#include "pipeline/gradient_stash.h"

#include <c10/core/GradMode.h>

#include <utility>

#include "gradients/gradient_accessor.h"

namespace isograd {

GradientStash::GradientStash(const std::vector<StageTensor>& tensors) : tensors_(tensors) {
  earlier_.reserve(tensors.size());
  for (const StageTensor& used : tensors) {
    earlier_.push_back(GradientAccessor(used.tensor).take());
  }
}

GradientStash::~GradientStash() {
  for (std::size_t index = 0; index < earlier_.size(); ++index) {
    GradientAccessor(tensors_[index].tensor).restore(std::move(earlier_[index]));
  }
}

void GradientStash::merge(double factor) {
  const c10::NoGradGuard no_grad;
  std::vector<at::Tensor> earlier = std::exchange(earlier_, {});
  for (std::size_t index = 0; index < earlier.size(); ++index) {
    const GradientAccessor gradient(tensors_[index].tensor);
    if (tensors_[index].is_own) {
      if (gradient.exists() && factor != 1) {
        gradient.values().mul_(factor);
      }
      gradient.accumulate(std::move(earlier[index]));
    } else {
      gradient.restore();
    }
  }
}

}  // namespace isograd
