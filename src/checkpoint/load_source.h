#pragma once

#include <optional>
#include <string>

#include "checkpoint/files.h"
#include "checkpoint/ranks.h"
#include "checkpoint/reader.h"
#include "checkpoint/safetensors_reader.h"
#include "checkpoint/training_state.h"

namespace isograd::checkpoint {

/// What `load` finds at its path: a checkpoint, or safetensors files.
class LoadSource {
 public:
  /// Collective. Rank 0 decides which of the two it is, and holds a checkpoint's lock for all.
  LoadSource(const CheckpointRanks& ranks, const Path& path);
  LoadSource(const LoadSource&) = delete;
  LoadSource& operator=(const LoadSource&) = delete;

  /// Local. Marks the entries of `training` that the files leave out, and checks the others.
  void open(TrainingState& training);
  /// Only after `open`.
  [[nodiscard]] Reader& reader() { return *reader_; }

  [[nodiscard]] bool is_checkpoint() const { return is_checkpoint_; }
  [[nodiscard]] const Path& path() const { return path_; }
  /// Throws the `UsageError` for a model or an optimizer that does not fit. `reason` is a clause.
  [[noreturn]] void throw_misfit(const std::string& reason) const;

 private:
  void open_checkpoint(TrainingState& training);
  void open_safetensors(const TrainingState& training);

  Path path_;
  bool is_checkpoint_ = true;
  /// What rank 0 has found: a checkpoint's manifest, or the fingerprint of safetensors files.
  std::string description_;
  std::optional<LockedCheckpoint> locked_;
  std::optional<SafetensorsReader> files_;
  Manifest manifest_;
  std::optional<Reader> reader_;
};

}  // namespace isograd::checkpoint
