#include "checkpoint/save_pretrained.h"

#include <isograd/error.h>

#include <algorithm>
#include <optional>
#include <set>

#include "checkpoint/folder.h"
#include "checkpoint/ranks.h"
#include "checkpoint/reader.h"
#include "checkpoint/rescue.h"
#include "checkpoint/safetensors_index.h"
#include "checkpoint/save.h"
#include "checkpoint/state_keeper.h"

namespace isograd::checkpoint {
namespace {

/// Equal on ranks that would write the same files.
std::string checksum_of_request(const ExportedTensors& tensors, const std::string& stem,
                                std::int64_t max_shard_bytes) {
  Json request = Json::array({stem, max_shard_bytes});
  for (const auto& [name, exported] : tensors) {
    request.push_back(Json::array({name, exported.source, exported.dtype}));
  }
  return checksum_of(request.dump());
}

}  // namespace

void save_pretrained(const Path& path, TrainingState training, const ExportedTensors& tensors,
                     const ModelDescription& description, std::int64_t max_shard_bytes) {
  if (const std::shared_ptr<StateKeeper> keeper = std::exchange(training.keeper, nullptr)) {
    keeper->save_weights(std::move(training), [&](TrainingState completed) {
      save_pretrained(path, std::move(completed), tensors, description, max_shard_bytes);
    });
    return;
  }
  std::set<std::string> sources;
  for (const auto& [name, exported] : tensors) {
    sources.insert(exported.source);
  }
  training.leave_out([&](const ModelEntry& entry) { return !sources.contains(entry.name); });
  go_alone_if_job_failed(training, SaveOrLoad::Save);
  const CheckpointRanks ranks(training.comm(), SaveOrLoad::Save);

  Path folder;
  const std::vector<std::string> requests = ranks.gather([&] {
    training.check();
    folder = checked_path(path);
    return checksum_of_request(tensors, description.stem, max_shard_bytes);
  });

  // Only rank 0 has this.
  std::optional<PendingModel> pending;
  const std::string place = ranks.share([&] {
    if (std::ranges::count(requests, requests.front()) != std::ssize(requests)) {
      throw UsageError("All ranks must give save_pretrained the same model and the same dtype.");
    }
    if (training.takes_lock_over) {
      FolderLock::revoke(Staging(folder, Staging::Place::Beside).root());
      FolderLock::revoke(Staging(folder, Staging::Place::Inside).root());
    }
    pending.emplace(folder, description, ranks.deadline());
    return std::string(1, static_cast<char>(pending->place()));
  });
  const Staging staging(folder, static_cast<Staging::Place>(place.front()));
  const Path checkpoint = staging.work() / "checkpoint";
  save(checkpoint, std::move(training), {}, {});

  std::vector<SafetensorsHeader> headers;
  ranks.on_all([&] {
    const LockedCheckpoint locked(checkpoint, ranks.deadline());
    const WeightFiles weights(locked.manifest, tensors, max_shard_bytes);
    headers = weights.headers();
    const std::vector<std::string> names = weight_file_names(description.stem, headers.size());
    ProgressLine progress(ranks.rank() == 0 ? "exporting" : "", weights.bytes(0, ranks.size()));
    for (std::size_t index = ranks.rank(); index < names.size(); index += ranks.size()) {
      weights.write(index, checkpoint, staging.files() / names[index], progress);
    }
  });

  ranks.on_all([&] {
    if (pending) {
      pending->publish(headers);
      pending.reset();
    }
  });
}

}  // namespace isograd::checkpoint
