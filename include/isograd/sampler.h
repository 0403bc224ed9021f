#pragma once

#include <ATen/core/ivalue.h>
#include <isograd/group.h>
#include <torch/data/samplers/base.h>

#include <cstddef>
#include <cstdint>
#include <memory>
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

  /// Starts the given epoch, which selects the shuffle. A position loaded for that epoch stays.
  void set_epoch(std::uint64_t epoch);
  /// The number of samples in this rank's share of the pass.
  [[nodiscard]] std::size_t size() const { return share_.size(); }
  /// The epoch that this sampler is in, or that a data loader's copy of it has gone on to.
  [[nodiscard]] std::uint64_t epoch() const;

  /// The epoch and the job's position in it, valid on any number of ranks. `consumed` is how many
  /// samples each rank has trained on in this pass, by default as many as `next` has given. A data
  /// loader reads ahead in a copy of the sampler, so with one, `consumed` is required.
  [[nodiscard]] c10::IValue state_dict(std::optional<std::size_t> consumed = std::nullopt) const;
  /// The next pass has the samples that were left in that epoch.
  void load_state_dict(const c10::IValue& state);

  /// Starts the next epoch if this one has begun. A data loader calls it before each pass.
  void reset(std::optional<std::size_t> new_size = std::nullopt) override;
  std::optional<std::vector<std::size_t>> next(std::size_t batch_size) override;
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 private:
  struct Progress;

  /// As `begin_pass`, apart from the copies made so far.
  void restart(std::uint64_t epoch, std::size_t start);
  void begin_pass(std::uint64_t epoch, std::size_t start);
  void share_progress();

  std::size_t dataset_size_;
  int rank_;
  int ranks_;
  DistributedSamplerOptions options_;
  std::uint64_t epoch_ = 0;
  /// How many samples of the epoch the job had before this pass.
  std::size_t start_ = 0;
  bool begun_ = false;
  /// Whether `next` has been asked for more than it had.
  bool has_run_out_ = false;
  std::vector<std::size_t> share_;
  std::size_t position_ = 0;
  /// Shared with the copies made since the last `set_epoch` or load.
  std::shared_ptr<Progress> progress_;
};

}  // namespace isograd
