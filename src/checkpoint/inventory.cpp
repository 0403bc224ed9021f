#include "checkpoint/inventory.h"

#include <ATen/ops/empty.h>
#include <isograd/error.h>

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "base/text.h"
#include "checkpoint/elements.h"
#include "checkpoint/values.h"
#include "sharding/partitioner.h"
#include "sharding/sharded_param.h"

namespace isograd::checkpoint {
namespace {

constexpr std::int64_t kSampleSize = 16;
/// A smaller piece would cost a reader more than it saves the writers.
constexpr std::int64_t kLeastPieceBytes = std::int64_t{1} << 20;

/// `range` is `rank`'s part of a tensor with the shape of `parameter`.
Piece range_piece(const at::Tensor& range, const at::Tensor& parameter, const ShardSpec& spec,
                  int rank, const std::string& key) {
  check_storable(range, key);
  const ShardSpec::Range own = spec.range(rank);
  if (range.numel() != own.size) {
    throw UsageError(text(key, " has ", range.numel(), " elements, but this rank owns ", own.size,
                          " of the parameter's."));
  }
  return {{dtype_of(range.scalar_type()), parameter.sizes().vec(), spec}, range, own.begin};
}

}  // namespace

Inventory::Inventory(const Subject& subject, const c10::IValue& extra, int rank) : rank_(rank) {
  subject.check();
  holders_ = subject.holders();
  if (subject.model) {
    manifest_.model = add_model(subject);
  }
  if (subject.optimizer) {
    manifest_.optimizer = add_optimizer(subject);
  }
  manifest_.extra = add_value(extra, "extra", 0);
}

void Inventory::add(const std::string& key, Piece piece) {
  if (rank_ == holders_.first || rank_ == piece.stored.spec.first) {
    manifest_.tensors[key] = piece.stored;
  }
  add_piece(pieces_, key, std::move(piece));
}

void Inventory::add_replicated(const std::string& key, const at::Tensor& tensor) {
  add(key, whole_piece(tensor, holders_.first, key));
  replicated_.insert(key);
}

Json Inventory::add_value(const c10::IValue& value, const std::string& place, int writer) {
  return encode(value, place, [&](const std::string& key, const at::Tensor& tensor) {
    Piece piece = whole_piece(tensor, writer, key);
    if (rank_ == writer) {
      add(key, std::move(piece));
    }
  });
}

Record Inventory::add_model(const Subject& subject) {
  const auto shared = subject.shared_names();
  Record record;
  std::unordered_map<const c10::TensorImpl*, std::string> first_names;
  for (const Entry& entry : *subject.model) {
    std::string place = place_in("model", entry.name);
    if (entry.role == Entry::Role::Value) {
      record[entry.name] = add_value(entry.value, place, holders_.first);
      continue;
    }
    const auto [first, is_new] = first_names.emplace(entry.value.unsafeToTensorImpl(), entry.name);
    const auto name = shared.find(first->first);
    place = name != shared.end() ? place_in("model", name->second.first) : place;
    if (!is_new) {
      record[entry.name] = record.at(first->second);
    } else if (name != shared.end() && !name->second.second) {
      record[entry.name] = encode(entry.value, place, [](const std::string&, const at::Tensor&) {});
    } else if (entry.role == Entry::Role::Buffer) {
      // Buffers may differ between ranks, so they cannot share the writing.
      record[entry.name] = add_value(entry.value, place, holders_.first);
    } else {
      const auto store = [&](const std::string& key, const at::Tensor& tensor) {
        if (const ShardedParam* weights = ShardedParam::of(tensor)) {
          add(key, range_piece(weights->own(), tensor, weights->spec(), rank_, key));
        } else {
          add_replicated(key, tensor);
          replicated_parameters_.push_back(tensor);
        }
      };
      record[entry.name] = encode(entry.value, place, store);
    }
  }
  return record;
}

Record Inventory::add_state(const Fields& state, const std::string& name,
                            const at::Tensor& parameter, const std::optional<ShardSpec>& spec) {
  const auto store = [&](const std::string& key, const at::Tensor& tensor) {
    if (!spec) {
      add_replicated(key, tensor);
    } else if (spec->owners() > 1 && tensor.dim() > 0) {
      add(key, range_piece(tensor, parameter, *spec, rank_, key));
    } else {
      add(key, whole_piece(tensor, spec->first, key));
    }
  };
  Record record;
  for (const auto& [field, value] : state) {
    record[field] = encode(value, place_in(place_in("optimizer", name), field), store);
  }
  return record;
}

SavedOptimizer Inventory::add_optimizer(const Subject& subject) {
  const Optimizer& optimizer = *subject.optimizer;
  const std::vector<Optimizer::Group> groups = optimizer.groups();
  const std::vector<std::vector<std::string>> names = subject.names_in(groups);
  const std::vector<Fields> states = optimizer.states();
  const auto shared = subject.shared_names();

  SavedOptimizer saved{.kind = optimizer.kind()};
  auto state = states.begin();
  for (std::size_t group = 0; group < groups.size(); ++group) {
    saved.groups.emplace_back();
    for (const auto& [setting, value] : groups[group].settings) {
      saved.groups.back().settings[setting] =
          add_value(value, place_in(text("param_groups[", group, "]"), setting), 0);
    }
    for (std::size_t index = 0; index < names[group].size(); ++index, ++state) {
      const at::Tensor& parameter = groups[group].parameters[index];
      if (const auto name = shared.find(parameter.unsafeGetTensorImpl());
          name != shared.end() && !name->second.second) {
        continue;
      }
      saved.groups.back().parameters.push_back(names[group][index]);
      std::optional<ShardSpec> spec = optimizer.spec_of(parameter);
      if (spec) {
        spec->first += holders_.first;
      }
      Record record = add_state(*state, names[group][index], parameter, spec);
      if (!record.empty() && rank_ == (spec ? spec->first : holders_.first)) {
        saved.states[names[group][index]] = std::move(record);
      }
    }
  }
  return saved;
}

std::string Inventory::sample() const {
  std::string bytes;
  for (const at::Tensor& parameter : replicated_parameters_) {
    if (parameter.numel() > 0) {
      const at::Tensor first =
          at::empty({std::min(parameter.numel(), kSampleSize)}, parameter.scalar_type());
      copy_out(parameter, 0, first);
      bytes += bytes_of(first);
    }
  }
  return checksum_of(bytes);
}

Pieces Inventory::pieces_for(const Catalog& agreed) const {
  const auto refuse = [](const std::string& key, const std::string& here,
                         const std::string& elsewhere) {
    throw UsageError(text(key, " is ", here, " on this rank, but ", elsewhere,
                          " on another. All ranks must save the same model and optimizer."));
  };
  Pieces pieces;
  for (auto [key, piece] : pieces_) {
    const auto found = agreed.find(key);
    if (found == agreed.end()) {
      refuse(key, piece.stored.describe(), "missing");
    }
    const Stored& stored = found->second;
    if (stored.dtype != piece.stored.dtype || stored.shape != piece.stored.shape) {
      refuse(key, piece.stored.describe(), stored.describe());
    }
    if (!replicated_.contains(key) && stored.spec != piece.stored.spec) {
      refuse(key, "sharded in one way", "in another");
    }
    if (stored.spec.is_owner(rank_)) {
      piece.stored = stored;
      pieces.emplace(key, std::move(piece));
    }
  }
  for (const auto& [key, stored] : agreed) {
    if (stored.spec.is_owner(rank_) && !pieces.contains(key)) {
      refuse(key, "missing", stored.describe());
    }
  }
  return pieces;
}

void assign_writers(Catalog& catalog, const std::set<std::string>& keys, Holders holders) {
  const int ranks = holders.count;
  std::vector<std::int64_t> loads(ranks);
  for (const std::string& key : keys) {
    Stored& stored = catalog.at(key);
    ShardSpec& spec = stored.spec;
    const auto pieces = std::clamp<std::int64_t>(stored.bytes() / kLeastPieceBytes, 1, ranks);
    spec.shard_size = std::max<std::int64_t>((spec.count + pieces - 1) / pieces, 1);
    spec.first = least_loaded(loads, spec.owners());
    for (int rank = spec.first; spec.is_owner(rank); ++rank) {
      loads[rank] += spec.range(rank).size * stored.item_bytes();
    }
    spec.first += holders.first;
  }
}

}  // namespace isograd::checkpoint
