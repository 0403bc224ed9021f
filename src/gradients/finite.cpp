#include "gradients/finite.h"

#include <ATen/core/functional.h>

#include <limits>

#include "base/text.h"
#include "comm/non_finite.h"
#include "compat/tensor.h"
#include "device/batches.h"
#include "device/tensors.h"
#include "gradients/gradient_accessor.h"
#include "job/job.h"

namespace isograd {
namespace {

/// Waits for a device. A dense CPU tensor costs no operator, as this may run for every parameter.
bool is_finite(const at::Tensor& gradient) {
  if (gradient.is_sparse()) {
    return is_finite(gradient._values());
  }
  if (gradient.layout() != at::kStrided || is_python_subclass(gradient) ||
      is_zero_tensor(gradient)) {
    return true;
  }
  const at::Tensor dense = gradient.is_cpu() && gradient.is_non_overlapping_and_dense()
                               ? gradient
                               : contiguous_copy(gradient.detach().cpu());
  return are_finite(static_cast<const std::byte*>(dense.const_data_ptr()), dense.numel(),
                    dense.scalar_type());
}

}  // namespace

FiniteCheck::FiniteCheck(Communicator& comm, const ParameterSnapshot& snapshot)
    : comm_(comm), snapshot_(snapshot) {
  if (NonFiniteDetector* detector = comm_.detector()) {
    detector->set_watching(true);
  }
}

void FiniteCheck::see(std::size_t parameter, const at::Tensor& gradient, bool bypasses_comm) {
  if (!has_warned_ && gradient.defined() && gradient.is_cpu() &&
      (comm_.detector() == nullptr || bypasses_comm || gradient.is_sparse()) &&
      !is_finite(gradient)) {
    warn({comm_.info().rank}, parameter);
  }
}

void FiniteCheck::see_on_device(const BucketPlan& bucket,
                                const std::vector<at::Tensor>& gradients) {
  if (has_warned_) {
    return;
  }
  const std::vector<at::Tensor> dense = c10::fmap(gradients, [](const at::Tensor& each) {
    return each.defined() && each.layout() == at::kStrided && each.numel() > 0 ? each
                                                                               : at::Tensor();
  });
  for (const std::vector<std::size_t>& slots : sort_by_kind(dense)) {
    const at::Tensor largest =
        norms_of(c10::fmap(slots, [&](std::size_t slot) { return dense[slot]; }),
                 std::numeric_limits<double>::infinity());
    maxima_.push_back(
        {c10::fmap(slots, [&](std::size_t slot) { return bucket.slots[slot].parameter; }),
         HostCopy(largest, HostCopy::Start::WithValues)});
  }
}

void FiniteCheck::read_arrived_maxima() {
  for (; !maxima_.empty() && maxima_.front().values.has_arrived(); maxima_.pop_front()) {
    const auto& [parameters, values] = maxima_.front();
    const bool are_all_finite = is_finite(values.host());
    for (std::size_t index = 0; !are_all_finite && !has_warned_ && index < parameters.size();
         ++index) {
      // The model may have lost parameters since then.
      if (!is_finite(values.host()[static_cast<std::int64_t>(index)]) &&
          parameters[index] < snapshot_.parameters().size()) {
        warn({comm_.info().rank}, parameters[index]);
      }
    }
  }
}

void FiniteCheck::end_step() {
  read_arrived_maxima();
  NonFiniteDetector* detector = comm_.detector();
  const std::vector<int> ranks = detector != nullptr ? detector->take() : std::vector<int>();
  // The sum may have been that of an aborted step, which has left no gradient.
  for (std::size_t index = 0;
       !ranks.empty() && !has_warned_ && index < snapshot_.parameters().size(); ++index) {
    const GradientAccessor gradient(snapshot_.parameters()[index]);
    if (gradient.exists() && !is_finite(gradient.values())) {
      warn(ranks, index);
    }
  }
}

void FiniteCheck::warn(const std::vector<int>& ranks, std::size_t parameter) {
  has_warned_ = true;
  if (NonFiniteDetector* detector = comm_.detector()) {
    detector->set_watching(false);
  }
  comm_.job().announce(
      "not finite " + comm_.info().id,
      text("The gradient of ", snapshot_.name(parameter), " is not finite on ",
           rank_list(c10::fmap(ranks, [&](int rank) { return comm_.info().members[rank]; })),
           ", and so the average will not be. Look at that batch, unless a loss scaler is seeking "
           "its scale. This is said once."));
}

}  // namespace isograd
