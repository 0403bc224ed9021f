#include "checkpoint/step_folders.h"

#include <isograd/error.h>

#include <algorithm>
#include <charconv>
#include <iomanip>
#include <set>

#include "base/text.h"
#include "checkpoint/background_save.h"
#include "checkpoint/folder.h"
#include "checkpoint/integrity.h"
#include "checkpoint/ranks.h"
#include "checkpoint/reader.h"

namespace isograd::checkpoint {
namespace {

/// A checkpoint that another process reads for longer is left for the next save to remove.
constexpr Milliseconds kLongestWaitForReader{1000};

void remove_or_warn(const Path& folder) {
  try {
    remove_checkpoint(folder, Deadline(kLongestWaitForReader));
  } catch (const Error& error) {
    warn(text(folder, " stays until the next save. ", error.what()));
  }
}

/// Whether the manifest is right, and the parts have their sizes.
bool opens(const Path& folder) {
  try {
    const LockedCheckpoint locked(folder, Deadline(kLongestWaitForReader));
    return true;
  } catch (const Error&) {
    return false;
  }
}

/// Why this rank's share of the checkpoint is not whole, or nothing. A file that cannot be read is
/// an error instead: the run would go back to an older step, and overwrite good checkpoints.
std::string find_fault(const Path& folder, const CheckpointRanks& ranks) {
  const FolderLock lock = FolderLock::to_read(folder, ranks.deadline());
  const Path file = manifest_file(folder);
  if (!is_taken(file)) {
    return "It is unfinished.";
  }
  if (!Manifest::is_familiar(file) && !Manifest::is_of_later_release(file)) {
    return text(file, " is damaged, or is not a manifest.");
  }
  try {
    const Manifest manifest = Manifest::parse(read_manifest(folder), file);
    for (int rank = 0; rank < std::ssize(manifest.parts); ++rank) {
      if (const Path part = part_file(folder, manifest.id, rank); !is_taken(part)) {
        return text(part, " is missing.");
      }
    }
    verify_parts(folder, manifest, ranks.rank(), ranks.size());
    return {};
  } catch (const Damaged& error) {
    return error.what();
  }
}

}  // namespace

StepFolders::StepFolders(const Path& folder, std::int64_t keep)
    : folder_(std::filesystem::absolute(checked_path(folder))), keep_(keep) {
  if (keep < 1) {
    throw UsageError(text("CheckpointManager got a keep of ", keep, ", but must keep 1 or more."));
  }
}

Path StepFolders::path_of(std::int64_t step) const {
  if (step < 0) {
    throw UsageError(text("CheckpointManager got the step ", step, ", but steps start at 0."));
  }
  return folder_ / text("step-", std::setfill('0'), std::setw(8), step);
}

std::vector<std::int64_t> StepFolders::steps() const {
  std::set<std::int64_t> found;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder_, error); !error && entry != end(entry);
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    const std::size_t digits = std::min(name.find_first_of("0123456789"), name.size());
    std::int64_t step = 0;
    std::from_chars(name.data() + digits, name.data() + name.size(), step);
    if (name == path_of(step).filename() || name == hidden_folder(path_of(step)).filename()) {
      found.insert(step);
    }
  }
  // A run that took an unreadable folder for an empty one would start again from nothing.
  if (error && error != std::errc::no_such_file_or_directory) {
    throw Error(text("Could not list ", folder_, ": ", error.message(), "."));
  }
  return {found.rbegin(), found.rend()};
}

std::optional<Path> StepFolders::latest(const std::shared_ptr<Communicator>& comm) const {
  BackgroundSave::await_latest();
  const CheckpointRanks ranks(comm, SaveOrLoad::Load);
  const std::string listed = ranks.share([&] {
    if (is_taken(manifest_file(folder_))) {
      throw UsageError(text(folder_, " is itself a checkpoint. Give it to load, and give ",
                            "CheckpointManager a folder of its own."));
    }
    return Json(steps()).dump();
  });
  for (const std::int64_t step : parse_json(listed).get<std::vector<std::int64_t>>()) {
    Path folder = path_of(step);
    const std::vector<std::string> faults = ranks.gather([&] { return find_fault(folder, ranks); });
    const std::string fault = ranks.share([&] { return std::ranges::max(faults); });
    if (fault.empty()) {
      return folder;
    }
    if (ranks.rank() == 0) {
      warn(text("latest() skips ", folder, ". ", fault));
    }
  }
  return std::nullopt;
}

void StepFolders::revoke_locks() const {
  for (const std::int64_t step : steps()) {
    FolderLock::revoke(path_of(step));
    FolderLock::revoke(hidden_folder(path_of(step)));
  }
}

void StepFolders::remove_unfinished() const {
  for (const std::int64_t step : steps()) {
    if (const Path hidden = hidden_folder(path_of(step));
        is_taken(hidden) && !std::filesystem::is_symlink(hidden)) {
      remove_or_warn(hidden);
    }
  }
}

void StepFolders::remove_older_than(const Path& saved) const {
  std::int64_t kept = 0;
  for (const std::int64_t step : steps()) {
    const Path folder = path_of(step);
    if (folder == saved) {
      kept = 1;
    } else if (kept == 0) {
      if (opens(folder)) {
        warn(text(folder, " has a higher step than the one just saved, so latest() prefers it if ",
                  "it is whole. Remove it if it is from another run."));
      }
    } else if (is_managed(folder)) {
      if (kept == keep_ || !is_taken(manifest_file(folder))) {
        remove_or_warn(folder);
      } else if (opens(folder)) {
        ++kept;
      }
    }
  }
}

}  // namespace isograd::checkpoint
