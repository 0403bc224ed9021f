#include "checkpoint/save.h"

#include <isograd/error.h>

#include "base/text.h"
#include "checkpoint/folder.h"
#include "checkpoint/inventory.h"
#include "checkpoint/lockstep.h"
#include "checkpoint/rank_state.h"

namespace isograd::checkpoint {
namespace {

/// What a rank adds to rank 0's manifest.
std::string print_report(const Inventory& inventory) {
  const Manifest& own = inventory.manifest();
  return Json{{"sample", inventory.sample()},
              {"tensors", print_catalog(own.tensors)},
              {"states", own.optimizer ? Json(own.optimizer->states) : Json::object()}}
      .dump();
}

Manifest merge(const Inventory& inventory, const std::vector<std::string>& reports) {
  const int ranks = static_cast<int>(reports.size());
  Manifest manifest = inventory.manifest();
  const Json sample = parse_json(reports[0]).at("sample");
  bool replicas_agree = true;
  for (int rank = 1; rank < ranks; ++rank) {
    const Json report = parse_json(reports[rank]);
    replicas_agree = replicas_agree && report.at("sample") == sample;
    manifest.tensors.merge(parse_catalog(report.at("tensors"), ranks, kMostBytes));
    for (const auto& [name, state] : report.at("states").items()) {
      if (!manifest.optimizer) {
        throw UsageError("Another rank gave an optimizer, but this one did not. All must.");
      }
      manifest.optimizer->states[name] = state.get<Record>();
    }
  }
  if (replicas_agree) {
    deal(manifest.tensors, inventory.replicated(), ranks);
  } else {
    warn(
        "The ranks have different parameters, so save takes those of the first. A rank's own "
        "belong in rank_state.");
  }
  return manifest;
}

}  // namespace

void save(const Path& path, const Subject& subject, const c10::IValue& extra,
          const c10::IValue& rank_state) {
  const Lockstep ranks(subject.channel(), Lockstep::Purpose::Save);
  Path folder;
  std::optional<Inventory> inventory;
  Pieces pieces;
  const std::vector<std::string> reports = ranks.gather([&] {
    folder = checked_path(path);
    inventory.emplace(subject, extra, ranks.rank());
    pieces = pieces_of_rank_state(rank_state, ranks.rank());
    return print_report(*inventory);
  });

  // Only rank 0 has these.
  Manifest manifest;
  std::optional<Draft> draft;
  const std::string plan = ranks.share([&] {
    manifest = merge(*inventory, reports);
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
