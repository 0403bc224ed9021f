#include "gradients/drift.h"

#include <ATen/core/functional.h>
#include <c10/util/hash.h>

#include <algorithm>
#include <map>

#include "base/text.h"
#include "comm/agreement.h"
#include "compat/tensor.h"
#include "device/tensors.h"
#include "gradients/param_layout.h"
#include "gradients/replicas.h"
#include "job/job.h"

namespace isograd {
namespace {

/// The squares of 65,535 such checksums add up to less than 2^63.
constexpr int kChecksumBits = 23;

/// Sharded weights have one copy, and reading a lazy device's would cut its graph.
bool is_checked(const at::Tensor& parameter) {
  return !is_lazy(parameter.device()) && parameter.has_storage() &&
         !is_python_subclass(parameter) && !layout_of(parameter).weights &&
         parameter.is_non_overlapping_and_dense();
}

/// The `index`th section of the model, as flat views of the parameters' memory.
std::vector<at::Tensor> section_of(const std::vector<at::Tensor>& parameters, std::int64_t index) {
  std::int64_t total = 0;
  for (const at::Tensor& parameter : parameters) {
    total += parameter.numel();
  }
  std::int64_t begin = total * index / DriftCheck::kSections;
  std::int64_t end = total * (index + 1) / DriftCheck::kSections;
  std::vector<at::Tensor> pieces;
  for (const at::Tensor& parameter : parameters) {
    const std::int64_t first = std::max<std::int64_t>(begin, 0);
    const std::int64_t count = std::min(end, parameter.numel()) - first;
    if (count > 0 && is_checked(parameter)) {
      pieces.push_back(flat_view(parameter, first, {count}));
    }
    begin -= parameter.numel();
    end -= parameter.numel();
  }
  return pieces;
}

}  // namespace

std::vector<at::Tensor> DriftCheck::copies() const {
  if (subject_ == Subject::WholeWeights) {
    return snapshot_.parameters();
  }
  return c10::fmap(snapshot_.parameters(), [](const at::Tensor& parameter) {
    const auto* storage = dynamic_cast<const ShardedStorage*>(storage_owner(parameter));
    return storage != nullptr ? storage->own() : parameter;
  });
}

void DriftCheck::summarize(StepSummary& summary) {
  if (trust_ == Trust::Exempt) {
    return;
  }
  std::uint64_t hash = 0;
  at::Tensor on_device;
  for (const at::Tensor& piece : section_of(copies(), step_ % kSections)) {
    if (piece.is_cpu()) {
      hash = c10::hash_combine(hash, checksum(piece));
    } else {
      on_device = on_device.defined() ? on_device.add(sum_of_bits(piece)) : sum_of_bits(piece);
    }
  }
  if (on_device.defined() && (pending_.empty() || pending_.back().first != step_)) {
    pending_.emplace_back(step_, HostCopy(on_device, HostCopy::Start::WithValues));
  }
  const std::int64_t due = step_ - static_cast<std::int64_t>(kDeviceDelay);
  while (!pending_.empty() && pending_.front().first < due) {
    pending_.pop_front();
  }
  if (!pending_.empty() && pending_.front().first == due) {
    pending_.front().second.await();
    hash = c10::hash_combine(hash, checksum(pending_.front().second.host()));
  }
  const auto value = static_cast<std::int64_t>(hash % (std::uint64_t{1} << kChecksumBits));
  summary.set(StepTotal::Checksums, 1);
  summary.set(StepTotal::ChecksumSum, value);
  // A square that is too large looks like a difference.
  summary.set(StepTotal::ChecksumSquares,
              (value * value) + (std::exchange(is_suspicious_, false) ? 1 : 0));
}

void DriftCheck::end_step(const StepSummary& result, bool is_running) {
  ++step_;
  if (!is_running && trust_ == Trust::Full && result.any(RankFlag::Running)) {
    trust_ = Trust::HasJoined;
  }
  // The variance of the checksums is zero only if all are equal, and every rank comes to the same
  // verdict.
  const __int128 sum = result.total(StepTotal::ChecksumSum);
  if (sum * sum !=
      __int128{result.total(StepTotal::Checksums)} * result.total(StepTotal::ChecksumSquares)) {
    find_the_difference(is_running);
  }
}

void DriftCheck::find_the_difference(bool is_running) {
  const GroupInfo& info = comm_.info();
  std::vector<std::int64_t> own{static_cast<std::int64_t>(is_running ? trust_ : Trust::Exempt)};
  for (const at::Tensor& parameter : copies()) {
    own.push_back(is_checked(parameter) ? static_cast<std::int64_t>(checksum(parameter)) : 0);
  }
  std::vector<std::vector<std::int64_t>> table;
  comm_.run(kModelComparison,
            [&](const CallScope& scope) { table = all_gather_values(scope, own); });

  // The ranks that have the commonest value of a parameter, and the others.
  const auto sides = [&](std::size_t parameter, Trust worst) {
    std::map<std::int64_t, std::vector<int>> holders;
    std::vector<int> odd;
    for (int rank = 0; rank < info.size(); ++rank) {
      if (static_cast<Trust>(table[rank][0]) <= worst) {
        holders[table[rank][parameter + 1]].push_back(odd.emplace_back(info.members[rank]));
      }
    }
    std::vector<int> common;
    for (const auto& [value, ranks] : holders) {
      if (ranks.size() > common.size() || (ranks.size() == common.size() && ranks < common)) {
        common = ranks;
      }
    }
    std::erase_if(odd, [&](int rank) { return std::ranges::count(common, rank) > 0; });
    return std::pair(common, odd);
  };
  for (const Trust worst : {Trust::Full, Trust::HasJoined}) {
    for (std::size_t parameter = 0; parameter < snapshot_.parameters().size(); ++parameter) {
      const auto [common, odd] = sides(parameter, worst);
      if (odd.empty()) {
        continue;
      }
      const std::string finding =
          text("The parameter ", snapshot_.name(parameter), " has drifted on ", rank_list(odd),
               ": it differs from that of ", rank_list(common));
      if (worst == Trust::Full) {
        comm_.job().fail(Fault::Mismatch,
                         finding +
                             ". Look for another learning rate or an edit on one rank, and "
                             "for unequal numbers of threads, which can round differently. If "
                             "the weights may differ, turn check_drift off.");
      }
      warn(finding +
           ". A rank that joins misses updates of its optimizer's state; give it empty "
           "batches and use count_samples instead. It is no longer checked.");
      trust_ = trust_ == Trust::HasJoined && is_running ? Trust::Exempt : trust_;
      return;
    }
  }
}

}  // namespace isograd
