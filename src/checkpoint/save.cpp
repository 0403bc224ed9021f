#include "checkpoint/save.h"

#include <isograd/error.h>

#include "base/text.h"
#include "checkpoint/folder.h"
#include "checkpoint/rank_state.h"
#include "checkpoint/ranks.h"
#include "checkpoint/rescue.h"
#include "checkpoint/save_plan.h"

namespace isograd::checkpoint {
namespace {

/// What a rank sends to rank 0 for the manifest, as JSON. Only a stage's first replica lists the
/// stage's entries and the optimizer's groups.
std::string print_report(const SavePlan& plan, bool is_first_replica) {
  const Manifest& own = plan.manifest();
  Json report{{"checksum", plan.replicated_checksum()},
              {"tensors", print_catalog(own.tensors)},
              {"states", own.optimizer ? Json(own.optimizer->states) : Json::object()}};
  if (is_first_replica) {
    report["replicated"] = plan.replicated();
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
  bool replicas_agree = true;
  for (int rank = 1; rank < ranks; ++rank) {
    const Json& report = reports[rank];
    replicas_agree =
        replicas_agree && report.at("checksum") == reports[rank - (rank % replicas)].at("checksum");
    if (rank % replicas == 0) {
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
  if (!replicas_agree) {
    warn(
        "The ranks have different parameters or optimizer states, so save takes those of the "
        "first. A rank's own belong in rank_state.");
  }
  return manifest;
}

}  // namespace

void save(const Path& path, TrainingState training, const c10::IValue& extra,
          const c10::IValue& rank_state) {
  go_alone_if_job_failed(training, SaveOrLoad::Save, rank_state);
  const CheckpointRanks ranks(training.comm(), SaveOrLoad::Save);
  Path folder;
  std::optional<SavePlan> plan;
  WriteItems items;
  const std::vector<std::string> reports = ranks.gather([&] {
    folder = checked_path(path);
    plan.emplace(training, extra, ranks.rank());
    items = items_of_rank_state(rank_state, ranks.rank());
    return print_report(*plan, ranks.rank() == training.replica_ranks().first);
  });

  // Only rank 0 has these.
  Manifest manifest;
  std::optional<PendingSave> pending;
  const std::string assignment = ranks.share([&] {
    manifest = merge(*plan, reports, training.replica_ranks().count);
    manifest.id = pending.emplace(folder, ranks.deadline()).id();
    return Json{{"id", manifest.id}, {"tensors", print_catalog(manifest.tensors)}}.dump();
  });

  const std::vector<std::string> digests = ranks.gather([&] {
    const Json agreed = parse_json(assignment);
    const auto id = agreed.at("id").get<std::string>();
    items.merge(plan->items_for(parse_catalog(agreed.at("tensors"), ranks.size(), kMostBytes)));
    const PartDigest digest =
        write_part(part_file(PendingSave::find(folder, id), id, ranks.rank()), ranks.rank(), items);
    return digest.checksum + std::to_string(digest.bytes);
  });

  ranks.on_all([&] {
    if (pending) {
      for (const std::string& digest : digests) {
        manifest.parts.push_back(
            {std::stoll(digest.substr(kChecksumDigits)), digest.substr(0, kChecksumDigits)});
      }
      pending->publish(manifest.print());
    }
  });
}

}  // namespace isograd::checkpoint
