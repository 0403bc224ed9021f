#include "checkpoint/save.h"

#include <isograd/error.h>

#include "base/text.h"
#include "checkpoint/folder.h"
#include "checkpoint/inventory.h"
#include "checkpoint/lockstep.h"
#include "checkpoint/rank_state.h"

namespace isograd::checkpoint {
namespace {

/// What a rank adds to rank 0's manifest. The first holder of a part of the model speaks for it.
std::string print_report(const Inventory& inventory, bool is_first_holder) {
  const Manifest& own = inventory.manifest();
  Json report{{"sample", inventory.sample()},
              {"tensors", print_catalog(own.tensors)},
              {"states", own.optimizer ? Json(own.optimizer->states) : Json::object()}};
  if (is_first_holder) {
    report["replicated"] = inventory.replicated();
    report["model"] = own.model.value_or(Record());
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
  manifest.model->merge(report.at("model").get<Record>());
  for (std::size_t group = 0; group < field(report, "members").size(); ++group) {
    for (const Json& name : report.at("members").at(group)) {
      manifest.optimizer->groups.at(group).parameters.push_back(name.get<std::string>());
    }
  }
}

/// Each part of the model has `replicas` holders.
Manifest merge(const Inventory& inventory, const std::vector<std::string>& texts, int replicas) {
  const int ranks = static_cast<int>(texts.size());
  const std::vector<Json> reports =
      c10::fmap(texts, [](const auto& each) { return parse_json(each); });
  Manifest manifest = inventory.manifest();
  bool replicas_agree = true;
  for (int rank = 1; rank < ranks; ++rank) {
    const Json& report = reports[rank];
    replicas_agree =
        replicas_agree && report.at("sample") == reports[rank - (rank % replicas)].at("sample");
    if (rank % replicas == 0) {
      add_stage(manifest, reports[0], report);
    }
    manifest.tensors.merge(parse_catalog(report.at("tensors"), ranks, kMostBytes));
    for (const auto& [name, state] : report.at("states").items()) {
      if (!manifest.optimizer) {
        throw UsageError("Another rank gave an optimizer, but this one did not. All must.");
      }
      manifest.optimizer->states[name] = state.get<Record>();
    }
  }
  for (int first = 0; replicas_agree && first < ranks; first += replicas) {
    assign_writers(manifest.tensors, reports[first].at("replicated").get<std::set<std::string>>(),
                   {first, replicas});
  }
  if (!replicas_agree) {
    warn(
        "The ranks have different parameters, so save takes those of the first. A rank's own "
        "belong in rank_state.");
  }
  return manifest;
}

}  // namespace

void save(const Path& path, const Subject& subject, const c10::IValue& extra,
          const c10::IValue& rank_state) {
  const Lockstep ranks(subject.comm(), Lockstep::Purpose::Save);
  Path folder;
  std::optional<Inventory> inventory;
  Pieces pieces;
  const std::vector<std::string> reports = ranks.gather([&] {
    folder = checked_path(path);
    inventory.emplace(subject, extra, ranks.rank());
    pieces = pieces_of_rank_state(rank_state, ranks.rank());
    return print_report(*inventory, ranks.rank() == subject.holders().first);
  });

  // Only rank 0 has these.
  Manifest manifest;
  std::optional<Draft> draft;
  const std::string plan = ranks.share([&] {
    manifest = merge(*inventory, reports, subject.holders().count);
    manifest.id = draft.emplace(folder, ranks.deadline()).id();
    return Json{{"id", manifest.id}, {"tensors", print_catalog(manifest.tensors)}}.dump();
  });

  const std::vector<std::string> seals = ranks.gather([&] {
    const Json agreed = parse_json(plan);
    const auto id = agreed.at("id").get<std::string>();
    pieces.merge(
        inventory->pieces_for(parse_catalog(agreed.at("tensors"), ranks.size(), kMostBytes)));
    const Seal seal =
        write_part(part_file(Draft::find(folder, id), id, ranks.rank()), ranks.rank(), pieces);
    return seal.checksum + std::to_string(seal.bytes);
  });

  ranks.on_all([&] {
    if (draft) {
      for (const std::string& seal : seals) {
        manifest.parts.push_back(
            {std::stoll(seal.substr(kChecksumDigits)), seal.substr(0, kChecksumDigits)});
      }
      draft->publish(manifest.print());
    }
  });
}

}  // namespace isograd::checkpoint
