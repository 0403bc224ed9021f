#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/deadline.h"

namespace isograd {
class Communicator;
}

namespace isograd::checkpoint {

enum class SaveOrLoad : std::uint8_t { Save, SaveAsync, Load };

/// The ranks that save or load a checkpoint together. `on_all`, `gather` and `share` are
/// collective: each runs some local work, and then the ranks agree on whether it succeeded. If it
/// threw on any rank, all of them throw the same error, which names that rank, and the job can go
/// on.
class CheckpointRanks {
 public:
  /// `comm` is null for a process that acts alone. Its exceptions then pass unchanged.
  CheckpointRanks(std::shared_ptr<Communicator> comm, SaveOrLoad call);

  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  /// For a wait inside the local work. It passes before the other ranks time out on this one.
  [[nodiscard]] Deadline deadline() const;

  void on_all(c10::function_ref<void()> work) const;
  /// Returns all ranks' results on rank 0, and none on the others.
  [[nodiscard]] std::vector<std::string> gather(c10::function_ref<std::string()> work) const;
  /// Runs `work` on rank 0 alone, and returns its result on all ranks.
  [[nodiscard]] std::string share(c10::function_ref<std::string()> work) const;

 private:
  struct WorkResults {
    std::string own;
    /// The length of each rank's result. Empty if there is only one rank.
    std::vector<std::int64_t> sizes;
  };

  WorkResults run_and_agree(c10::function_ref<std::string()> work) const;
  [[nodiscard]] const char* call_name() const;

  std::shared_ptr<Communicator> comm_;
  SaveOrLoad call_;
};

/// The deadline of a call that this process makes alone.
Deadline local_deadline();

}  // namespace isograd::checkpoint
