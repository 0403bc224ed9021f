#include "pipeline/tied_weights.h"

#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <vector>

#include "base/text.h"
#include "comm/agreement.h"
#include "device/tensors.h"
#include "gradients/replicas.h"

namespace isograd {
namespace {

constexpr std::int64_t kComparedElements = 4096;

void transmit_set(const TensorSet& set) {
  std::vector<at::Tensor> weights;
  for (const StageTensor& member : set.members) {
    if (!member.is_buffer) {
      weights.push_back(member.tensor);
    }
  }
  // The user sees only the first user's copy in `parameters()`, and so freezes only that one.
  const at::Tensor trainable = at::empty({std::ssize(weights)}, at::kBool);
  std::ranges::transform(weights, trainable.data_ptr<bool>(), &at::Tensor::requires_grad);
  set.tied_comm->run("the transmission of shared weights", [&](const CallScope& scope) {
    scope.perform(Operation::broadcast(scope.info(), trainable, 0));
    broadcast_tensors(scope, weights, 0);
  });
  for (std::size_t index = 0; index < weights.size(); ++index) {
    weights[index].set_requires_grad(trainable.data_ptr<bool>()[index]);
  }
}

/// Covers `requires_grad` too. It is zero for a buffer, whose copies may differ.
std::uint64_t sampled_checksum(const StageTensor& member, std::int64_t round) {
  if (member.is_buffer) {
    return 0;
  }
  const at::Tensor flat = contiguous(alias_of(member.tensor)).view({-1});
  const std::int64_t stride = (flat.numel() / kComparedElements) + 1;
  return checksum(flat.slice(0, round % stride, flat.numel(), stride)) +
         (member.tensor.requires_grad() ? 1 : 0);
}

std::string compare_set(const TensorSet& set, std::int64_t round) {
  const std::vector<std::uint64_t> own = c10::fmap(
      set.members, [&](const StageTensor& member) { return sampled_checksum(member, round); });
  std::vector<std::vector<std::uint64_t>> all;
  set.tied_comm->run("the comparison of shared weights",
                     [&](const CallScope& scope) { all = all_gather_values(scope, own); });
  const GroupInfo& info = set.tied_comm->info();
  for (int rank = 1; rank < info.size(); ++rank) {
    for (std::size_t index = 0; index < own.size(); ++index) {
      if (all[rank][index] != all[0][index]) {
        return text(
            "The copies of the shared weight ", set.members[index].names.front(),
            " differ between rank ", info.members[0], " and rank ", info.members[rank],
            ". Give it the same optimizer settings on every stage, freeze it on all or none, and "
            "clip with the pipeline's clip_grad_norm; or use shared=\"transmit\".");
      }
    }
  }
  return {};
}

}  // namespace

void transmit_tied_weights(const StageParameters& parameters) {
  const c10::NoGradGuard no_grad;
  for (const TensorSet& set : parameters.sets()) {
    if (set.tied_comm) {
      transmit_set(set);
    }
  }
}

std::string compare_tied_weights(const StageParameters& parameters, std::int64_t round) {
  const c10::NoGradGuard no_grad;
  std::string first_difference;
  // This goes on after a difference, because other ranks wait in the later sets' comparisons.
  for (const TensorSet& set : parameters.sets()) {
    std::string difference = set.tied_comm ? compare_set(set, round) : "";
    if (first_difference.empty()) {
      first_difference = std::move(difference);
    }
  }
  return first_difference;
}

}  // namespace isograd
