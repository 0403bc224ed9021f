#pragma once

#include <cstdint>
#include <deque>

#include "comm/communicator.h"
#include "comm/staging.h"
#include "gradients/model.h"
#include "gradients/step_summary.h"

namespace isograd {

/// Notices weights that differ between ranks. Each step's summary has a checksum of the next
/// section of the model, so a step reads little and sends nothing more.
class DriftCheck {
 public:
  static constexpr std::int64_t kSections = 64;
  /// A device's checksum is read this many steps later, when it is sure to have arrived.
  static constexpr std::size_t kDeviceDelay = 8;

  /// What the ranks have copies of: the weights that are not sharded, or their ranges of the
  /// others.
  enum class Subject : std::uint8_t { WholeWeights, Shards };

  /// Both must outlive it.
  DriftCheck(Communicator& comm, const ParameterSnapshot& snapshot, Subject subject)
      : comm_(comm), snapshot_(snapshot), subject_(subject) {}

  /// Local. Has all ranks compare the whole model in the next step.
  void suspect() { is_suspicious_ = true; }
  /// Local. For a rank that has not joined.
  void summarize(StepSummary& summary);
  /// Collective if the checksums differ, and then fails the job. A difference only on ranks that
  /// have once joined gets a warning, since their optimizers have missed steps.
  void end_step(const StepSummary& result, bool is_running);

 private:
  /// How far a rank's weights are expected to equal the others'.
  enum class Trust : std::uint8_t { Full, HasJoined, Exempt };

  /// One for each parameter. Those that `is_checked` are compared.
  [[nodiscard]] std::vector<at::Tensor> copies() const;
  void find_the_difference(bool is_running);

  Communicator& comm_;
  const ParameterSnapshot& snapshot_;
  const Subject subject_;
  std::int64_t step_ = 0;
  Trust trust_ = Trust::Full;
  bool is_suspicious_ = false;
  /// The device's checksums that are on their way, by step.
  std::deque<std::pair<std::int64_t, HostCopy>> pending_;
};

}  // namespace isograd
