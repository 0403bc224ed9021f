#include "checkpoint/save.h"

#include <isograd/error.h>

#include "base/text.h"
#include "checkpoint/folder.h"
#include "checkpoint/rank_state.h"
#include "checkpoint/ranks.h"
#include "checkpoint/rescue.h"
#include "checkpoint/save_plan.h"
#include "checkpoint/slices.h"
#include "checkpoint/snapshot.h"
#include "checkpoint/state_keeper.h"
#include "comm/communicator.h"
#include "gradients/step.h"
#include "job/job.h"

namespace isograd::checkpoint {
namespace {

/// What a rank sends to rank 0 for the manifest, as JSON. Only a stage's first replica lists the
/// stage's entries and the optimizer's groups.
std::string print_report(const SavePlan& plan, int rank, ReplicaRanks replicas) {
  const Manifest& own = plan.manifest();
  Json report{{"checksum", plan.replicated_checksum()},
              {"tensors", print_catalog(own.tensors)},
              {"sliced", plan.sliced()},
              {"states", own.optimizer ? Json(own.optimizer->states) : Json::object()}};
  if (rank == replicas.first) {
    report["replicated"] = plan.replicated();
  }
  if (rank == replicas.first_unsplit) {
    report["model"] = own.model.value_or(EncodedFields());
    report["kind"] = own.optimizer ? own.optimizer->kind : "";
    for (const auto& group : own.optimizer ? own.optimizer->groups : SavedOptimizer().groups) {
      report["members"].push_back(group.parameters);
      report["settings"].push_back(group.settings);
    }
  }
  return report.dump();
}

/// Adds a later stage's names to those of the first, whose report is `first`.
void add_stage(Manifest& manifest, const Json& first, const Json& report) {
  const auto field = [](const Json& json, const char* name) { return json.value(name, Json()); };
  for (const char* name : {"kind", "settings"}) {
    if (field(report, name) != field(first, name)) {
      throw UsageError(text("The optimizer's ", name, " is ", field(first, name),
                            " on the first stage, but ", field(report, name),
                            " on another. Give every stage the same groups, even "
                            "if some are empty."));
    }
  }
  manifest.model->merge(report.at("model").get<EncodedFields>());
  for (std::size_t group = 0; group < field(report, "members").size(); ++group) {
    for (const Json& name : report.at("members").at(group)) {
      manifest.optimizer->groups.at(group).parameters.push_back(name.get<std::string>());
    }
  }
}

/// On rank 0: the manifest from its own `plan` and all ranks' reports, with a writer for every
/// range. Each stage has `replicas` ranks. A model without a pipeline is one stage.
Manifest merge(const SavePlan& plan, const std::vector<std::string>& texts, int replicas) {
  const int ranks = static_cast<int>(texts.size());
  const std::vector<Json> reports =
      c10::fmap(texts, [](const auto& each) { return parse_json(each); });
  Manifest manifest = plan.manifest();
  Json sliced = plan.sliced();
  bool replicas_agree = true;
  for (int rank = 1; rank < ranks; ++rank) {
    const Json& report = reports[rank];
    replicas_agree =
        replicas_agree && report.at("checksum") == reports[rank - (rank % replicas)].at("checksum");
    sliced.update(report.at("sliced"));
    if (report.contains("model")) {
      add_stage(manifest, reports[0], report);
    }
    manifest.tensors.merge(parse_catalog(report.at("tensors"), ranks, kMostBytes));
    for (const auto& [name, state] : report.at("states").items()) {
      if (!manifest.optimizer) {
        throw UsageError("Another rank gave an optimizer, but this one did not. All must.");
      }
      manifest.optimizer->states[name] = state.get<EncodedFields>();
    }
  }
  for (int first = 0; replicas_agree && first < ranks; first += replicas) {
    assign_writers(manifest.tensors, reports[first].at("replicated").get<std::set<std::string>>(),
                   {first, replicas});
  }
  add_sliced(manifest.tensors, sliced);
  if (!replicas_agree) {
    warn(
        "The ranks have different parameters or optimizer states, so save takes those of the "
        "first. A rank's own belong in rank_state.");
  }
  return manifest;
}

/// All that a rank needs to write its part, with no further look at the model or the optimizer.
struct PreparedSave {
  Path folder;
  /// Only rank 0 has it. It has no id and no parts yet.
  Manifest manifest;
  WriteItems items;
  std::optional<StepFolders> steps;
  bool takes_lock_over = false;
};

/// Local. Waits for the save in flight, and decides whether this rank acts alone. An error that the
/// program has not heard of is left in `training`, where all ranks will hear of it.
void follow_earlier_save(TrainingState& training, const c10::IValue& rank_state) {
  const std::optional<std::string> failure = BackgroundSave::take_latest_failure();
  go_alone_if_job_failed(training, SaveOrLoad::Save, rank_state);
  if (failure && training.is_alone) {
    warn(*failure);  // This may be the last chance to save.
  } else if (failure) {
    training.failure = std::make_exception_ptr(
        Error(*failure + " This call has saved nothing either, and can be repeated."));
  }
}

/// Collective. Counters of steps drift apart on ranks that have had unequal numbers of batches.
void require_same_step(const CheckpointRanks& ranks, const Path& folder) {
  const std::string first = ranks.share([&] { return folder.filename().native(); });
  ranks.on_all([&] {
    if (folder.filename() != first) {
      throw UsageError(text("This rank saves ", folder.filename().native(), ", but the first rank ",
                            first, ". Give CheckpointManager the same step on all ranks."));
    }
  });
}

/// Collective. Decides which rank writes what, and touches no file. `finish` is local work on the
/// result.
PreparedSave prepare(const CheckpointRanks& ranks, const Path& path, const TrainingState& training,
                     const c10::IValue& extra, const c10::IValue& rank_state,
                     c10::function_ref<void(PreparedSave&)> finish) {
  PreparedSave prepared{.takes_lock_over = training.takes_lock_over};
  std::optional<SavePlan> plan;
  const std::vector<std::string> reports = ranks.gather([&] {
    plan.emplace(training, extra, ranks.rank());
    prepared.folder = checked_path(path);
    const int place = ranks.size() > 1 && training.is_on_grid()
                          ? training.global_rank.value_or(training.comm()->job().rank())
                          : ranks.rank();
    prepared.items = items_of_rank_state(rank_state, ranks.rank(), place);
    return print_report(*plan, ranks.rank(), training.replica_ranks());
  });
  const std::string catalog = ranks.share([&] {
    prepared.manifest = merge(*plan, reports, training.replica_ranks().count);
    return print_catalog(prepared.manifest.tensors).dump();
  });
  ranks.on_all([&] {
    prepared.items.merge(
        plan->items_for(parse_catalog(parse_json(catalog), ranks.size(), kMostBytes)));
    finish(prepared);
  });
  return prepared;
}

/// Collective. Writes the parts, and publishes the manifest. `action` is for the `ProgressLine`.
void write_and_publish(const CheckpointRanks& ranks, PreparedSave& prepared,
                       const std::string& action) {
  std::int64_t bytes = 0;
  for (const auto& [key, item] : prepared.items) {
    bytes += item.bytes_for(ranks.rank());
  }
  ProgressLine progress(ranks.rank() == 0 ? action : "", bytes);

  std::optional<PendingSave> pending;  // Only rank 0 has it.
  const std::string id = ranks.share([&] {
    if (prepared.takes_lock_over) {
      FolderLock::revoke(hidden_folder(prepared.folder));
      FolderLock::revoke(prepared.folder);
    }
    if (prepared.steps && prepared.takes_lock_over) {
      prepared.steps->revoke_locks();
    }
    if (prepared.steps) {
      prepared.steps->remove_unfinished();
    }
    pending.emplace(prepared.folder, ranks.deadline());
    if (prepared.steps) {
      pending->mark_as_managed();
    }
    return prepared.manifest.id = pending->id();
  });

  const std::vector<std::string> digests = ranks.gather([&] {
    const Path file = part_file(PendingSave::find(prepared.folder, id), id, ranks.rank());
    const PartDigest digest = write_part(file, ranks.rank(), prepared.items, progress);
    return digest.checksum + std::to_string(digest.bytes);
  });

  ranks.on_all([&] {
    if (!pending) {
      return;
    }
    for (const std::string& digest : digests) {
      prepared.manifest.parts.push_back(
          {std::stoll(digest.substr(kChecksumDigits)), digest.substr(0, kChecksumDigits)});
    }
    pending->publish(prepared.manifest.print());
    pending.reset();
    if (prepared.steps) {
      prepared.steps->remove_older_than(prepared.folder);
    }
  });
}

}  // namespace

void save(const Path& path, TrainingState training, const c10::IValue& extra,
          const c10::IValue& rank_state) {
  if (const std::shared_ptr<StateKeeper> keeper = std::exchange(training.keeper, nullptr)) {
    keeper->save(path, std::move(training), extra, rank_state);
    return;
  }
  follow_earlier_save(training, rank_state);
  const CheckpointRanks ranks(training.comm(), SaveOrLoad::Save);
  PreparedSave prepared = prepare(ranks, path, training, extra, rank_state, [](PreparedSave&) {});
  write_and_publish(ranks, prepared, "saving");
}

std::shared_ptr<BackgroundSave> save_async(const Path& path, TrainingState training,
                                           const c10::IValue& extra, const c10::IValue& rank_state,
                                           std::optional<StepFolders> steps) {
  if (const std::shared_ptr<StateKeeper> keeper = std::exchange(training.keeper, nullptr)) {
    return keeper->save_async(path, std::move(training), extra, rank_state, std::move(steps));
  }
  follow_earlier_save(training, rank_state);
  const std::shared_ptr<Communicator> comm = training.comm();
  const CheckpointRanks ranks(comm, SaveOrLoad::SaveAsync);
  if (ranks.size() > 1 && Step::automatic()->lacks_ranks()) {
    throw UsageError(
        "Some ranks have run out of batches, and would miss this save. Under join, save only when "
        "should_stop is true, or after all ranks have joined.");
  }
  if (steps) {
    require_same_step(ranks, path);
  }
  PreparedSave prepared = prepare(ranks, path, training, extra, rank_state, [&](PreparedSave& own) {
    // The program may change its working directory meanwhile.
    own.folder = std::filesystem::absolute(own.folder);
    if (ranks.rank() == 0 && is_taken(own.folder)) {
      check_replaceable(own.folder);
    }
    take_snapshot(own.items, ranks.rank());
  });
  prepared.steps = std::move(steps);
  const Path folder = prepared.folder;
  const CheckpointRanks writers(ranks.size() > 1 ? comm->background() : nullptr, SaveOrLoad::Save);
  return BackgroundSave::start(folder, [writers, prepared = std::move(prepared)]() mutable {
    write_and_publish(writers, prepared, "");
  });
}

}  // namespace isograd::checkpoint
