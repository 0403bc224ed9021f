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

/// Takes the ranks through steps of local work. Each step is collective. If its work throws on any
/// rank, it throws one error on all of them, which names that rank, and the job goes on.
class CheckpointRanks {
 public:
  enum class SaveOrLoad : std::uint8_t { Save, Load };

  /// With no communicator this process is alone, and errors pass as they are.
  CheckpointRanks(std::shared_ptr<Communicator> comm, SaveOrLoad direction);

  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  /// For a wait within a step. It ends before the other ranks give up on this one.
  [[nodiscard]] Deadline deadline() const;

  void on_all(c10::function_ref<void()> work) const;
  /// Returns all ranks' results on rank 0, and none on the others.
  [[nodiscard]] std::vector<std::string> gather(c10::function_ref<std::string()> work) const;
  /// Runs `work` on rank 0 alone, and returns its result on all ranks.
  [[nodiscard]] std::string share(c10::function_ref<std::string()> work) const;

 private:
  struct Results {
    std::string own;
    std::vector<std::int64_t> sizes;
  };

  Results run_and_agree(c10::function_ref<std::string()> work) const;
  [[nodiscard]] std::string broadcast(const Results& results, int root) const;

  std::shared_ptr<Communicator> comm_;
  SaveOrLoad direction_;
};

/// The deadline of a call that this process makes alone.
Deadline local_deadline();

}  // namespace isograd::checkpoint
