#pragma once

#include <isograd/group.h>
#include <torch/data/samplers/base.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

namespace isograd {

struct DistributedSamplerOptions {
  bool shuffle = true;
  /// Must be the same on all ranks.
  std::uint64_t seed = 0;
};

/// Gives each rank its share of a data set. Every sample goes to exactly one rank, so shares may
/// differ by one sample and a rank may get one batch fewer: see `DataParallel::join`. Local.
class DistributedSampler : public torch::data::samplers::Sampler<> {
 public:
  DistributedSampler(std::size_t dataset_size, const Group& group,
                     const DistributedSamplerOptions& options = {});

  /// Starts the given epoch, which selects the shuffle.
  void set_epoch(std::uint64_t epoch);
  /// The number of samples in this rank's share.
  [[nodiscard]] std::size_t size() const { return share_.size(); }

  /// Starts the next epoch if this one has begun. A data loader calls it before each pass.
  void reset(std::optional<std::size_t> new_size = std::nullopt) override;
  std::optional<std::vector<std::size_t>> next(std::size_t batch_size) override;
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 private:
  std::size_t dataset_size_;
  int rank_;
  int ranks_;
  DistributedSamplerOptions options_;
  std::uint64_t epoch_ = 0;
  bool begun_ = false;
  std::vector<std::size_t> share_;
  std::size_t position_ = 0;
};

}  // namespace isograd
