#include "tensor_parallel/weight_check.h"

#include <ATen/TensorOperators.h>
#include <c10/core/GradMode.h>
#include <c10/util/hash.h>

#include <algorithm>

#include "base/text.h"
#include "comm/agreement.h"
#include "compat/storage.h"
#include "job/job.h"

namespace isograd {
namespace {

constexpr std::uint64_t kDriftPeriod = 64;
/// For weights of at least 32 bits, and for those of 16.
constexpr double kDriftTolerance = 1e-3;
constexpr double kNarrowDriftTolerance = 0.05;
constexpr std::int64_t kComparedSliceElements = 16;

}  // namespace

WeightCheck::WeightCheck(std::shared_ptr<TensorGroup> group, std::string name, bool is_split)
    : group_(std::move(group)),
      name_(std::move(name)),
      is_split_(is_split),
      turn_(c10::get_hash(name_) % kDriftPeriod) {}

bool WeightCheck::see(const at::Tensor& parameter, const at::Tensor& gradient) {
  const c10::NoGradGuard no_grad;
  if (is_split_) {
    check_slices(parameter);
    return false;
  }
  if (!has_checked_gradient_) {
    check_gradient(gradient);
  }
  if (group_->passes() % kDriftPeriod == turn_) {
    check_drift(parameter);
  }
  return true;
}

std::vector<Sketch> WeightCheck::compare(const at::Tensor& tensor) {
  Sketch own;
  if (tensor.defined() && !is_sealed(tensor)) {
    own.add(tensor);
  }
  std::vector<Sketch> all;
  group_->enter_backward();
  group_->meet("the check of " + name_,
               [&](const CallScope& scope) { all = all_gather_value(scope, own); });
  return all;
}

void WeightCheck::check_gradient(const at::Tensor& gradient) {
  const std::vector<Sketch> all = compare(gradient);
  if (!std::ranges::all_of(all, [&](const Sketch& each) { return each.is_close_to(all[0]); })) {
    group_->comm()->job().fail(
        Fault::Mismatch,
        text("Tensor-parallel ranks disagree: they have different gradients for ", name_,
             ". If it works on split activations, give its module the style "
             "\"replicated_with_grad_allreduce\" in the plan. Otherwise give all ranks of the "
             "group the same targets and the same loss."));
  }
  has_checked_gradient_ =
      std::ranges::all_of(all, [](const Sketch& each) { return std::isnormal(each.norm()); });
}

void WeightCheck::check_drift(const at::Tensor& parameter) {
  const std::vector<Sketch> all = compare(parameter);
  const double tolerance = parameter.itemsize() >= 4 ? kDriftTolerance : kNarrowDriftTolerance;
  if (std::ranges::any_of(
          all, [&](const Sketch& each) { return !each.is_close_to(all[0], tolerance); })) {
    const GroupInfo& info = group_->comm()->info();
    info.job->announce(
        "tensor drift " + info.id,
        text("The parameter ", name_, " has drifted between tensor-parallel ",
             rank_list(info.members), ", and a checkpoint would keep the first rank's. Look for ",
             "another learning rate or an edit on one rank. This is said once."));
  }
}

void WeightCheck::check_slices(const at::Tensor& parameter) {
  at::Tensor start;
  if (!is_sealed(parameter) && parameter.numel() >= kComparedSliceElements) {
    start = parameter.reshape({-1}).narrow(0, 0, kComparedSliceElements).cpu();
  }
  const bool varies = start.defined() &&
                      (start != start[0]).sum().item<std::int64_t>() > kComparedSliceElements / 2;
  const std::vector<Sketch> all = compare(varies ? start : at::Tensor());
  if (all.size() > 1 && all[0].norm() > 0 && all[0].is_close_to(all[1], 0)) {
    const GroupInfo& info = group_->comm()->info();
    info.job->announce("equal slices " + info.id,
                       text("The ranks' slices of ", name_, " are equal. If it was initialised ",
                            "after tensor_parallel, do that before. This is said once."));
  }
}

}  // namespace isograd
