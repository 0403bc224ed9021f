#include "elastic/redistribution.h"

#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <c10/util/accumulate.h>

#include <algorithm>

#include "comm/agreement.h"
#include "comm/coalesced.h"
#include "comm/range_copy.h"
#include "comm/transients.h"
#include "device/streams.h"
#include "device/tensors.h"
#include "elastic/values.h"
#include "job/job.h"

namespace isograd::elastic {
namespace {

/// Parameters move in batches of about this size, so that a rank has little in both layouts at
/// once.
constexpr std::size_t kMovedBytes = std::size_t{64} << 20;

/// By parameter.
using Holdings = std::vector<std::vector<Holding>>;

Holdings exchange_holdings(const CallScope& scope, ShardStore& store) {
  checkpoint::Json own = checkpoint::Json::array();
  for (std::size_t index = 0; index < store.params().size(); ++index) {
    for (const Piece& piece : store.params()[index].pieces) {
      own.push_back({index, piece.range.begin, piece.range.size});
    }
  }
  Holdings holdings(store.params().size());
  for (int rank = 0; const std::string& list : all_gather_text(scope, own.dump())) {
    for (const checkpoint::Json& each : checkpoint::parse_json(list)) {
      holdings.at(each.at(0)).push_back({rank, {each.at(1), each.at(2)}});
    }
    ++rank;
  }
  return holdings;
}

/// The form of each of a parameter's fields. Its first holder describes them.
using StateForm = std::map<std::string, Form>;

std::vector<StateForm> exchange_forms(const CallScope& scope, ShardStore& store,
                                      const Holdings& holdings) {
  checkpoint::Json own = checkpoint::Json::array();
  for (std::size_t index = 0; index < holdings.size(); ++index) {
    if (!holdings[index].empty() && holdings[index].front().rank == store.rank()) {
      for (const auto& [name, value] : store.params()[index].pieces.front().state) {
        Tensors ignored;
        own.push_back({index, name, Form::of(value, ignored).json()});
      }
    }
  }
  std::vector<StateForm> forms(holdings.size());
  for (const std::string& list : all_gather_text(scope, own.dump())) {
    for (const checkpoint::Json& each : checkpoint::parse_json(list)) {
      forms.at(each.at(0)).emplace(each.at(1), Form(each.at(2)));
    }
  }
  return forms;
}

/// The copies that make the new pieces of some parameters.
class MoveBatch {
 public:
  explicit MoveBatch(ShardStore& store) : store_(store), self_(store.rank()) {}

  void add(ManagedParam& param, const std::vector<Holding>& holdings, const StateForm& form) {
    Moved& moved = moved_.emplace_back(
        Moved{&param, store_.level() < 3 ? contiguous(param.parameter) : at::Tensor()});
    bytes_ += param.parameter.nbytes();
    for (int rank = 0; rank < store_.size(); ++rank) {
      for (const Range range : store_.ranges_of(param, rank)) {
        if (std::ranges::none_of(holdings, [&](const Holding& each) {
              return each.rank == rank && is_same(each.range, range);
            })) {
          add_piece(moved, {rank, range}, *cover(range, holdings, rank), form);
        }
      }
    }
  }

  [[nodiscard]] bool is_full() const { return bytes_ >= kMovedBytes; }

  void run(const CallScope& scope) {
    copy_ranges(scope, copies_);
    await_results(*scope.info().job, store_.device());
    for (Moved& moved : moved_) {
      if (moved.whole.defined() && !moved.whole.is_same(moved.param->parameter)) {
        copy_values(moved.param->parameter, moved.whole);
      }
      std::ranges::move(moved.pieces, std::back_inserter(moved.param->pieces));
    }
    scope.perform(Operation::barrier());
    for (const Moved& moved : moved_) {
      const std::vector<Range> kept = store_.ranges_of(*moved.param, self_);
      std::erase_if(moved.param->pieces, [&](const Piece& piece) {
        return std::ranges::none_of(kept, [&](Range range) { return is_same(range, piece.range); });
      });
    }
    copies_.clear();
    moved_.clear();
    bytes_ = 0;
  }

 private:
  struct Moved {
    ManagedParam* param;
    /// The weights, below level 3.
    at::Tensor whole;
    std::vector<Piece> pieces;
  };
  /// Gives what this rank has of one tensor, in the piece that it sends from.
  using Source = c10::function_ref<at::Tensor(const Piece&)>;

  void add_piece(Moved& moved, Holding wanted, const std::vector<Holding>& parts,
                 const StateForm& form) {
    ManagedParam& param = *moved.param;
    const bool is_own = wanted.rank == self_;
    const Range all{0, param.spec.count};
    const auto add_ranges = [&](const at::TensorOptions& options, const at::Tensor& target,
                                Source source) {
      for (const auto& [from, range] : parts) {
        RangeCopy& copy = copies_.emplace_back(RangeCopy{from, wanted.rank, range.size, options});
        if (from == self_) {
          const Piece& piece = param.piece_with(range);
          copy.source = part_of(source(piece), piece.range, range);
        }
        copy.target = is_own ? part_of(target, wanted.range, range) : at::Tensor();
      }
    };
    const auto allocate = [&](at::IntArrayRef sizes, const at::TensorOptions& options) {
      return is_own ? at::empty(sizes, options) : at::Tensor();
    };

    Piece made{wanted.range};
    const at::TensorOptions options = param.parameter.options();
    if (moved.whole.defined()) {
      add_ranges(options, part_of(moved.whole, all, wanted.range),
                 [&](const Piece& piece) { return part_of(moved.whole, all, piece.range); });
    } else {
      made.weights = allocate({wanted.range.size}, options);
      add_ranges(options, made.weights, [](const Piece& piece) { return piece.weights; });
    }
    for (const auto& [name, field] : form) {
      Tensors tensors;
      for (const auto& [key, each] : field.tensors(store_.device())) {
        const auto source = [&](const Piece& piece) {
          Tensors own;
          Form::of(piece.state.at(name), own);
          return own.at(key);
        };
        if (store_.is_range_field(name)) {
          add_ranges(each.options, tensors[key] = allocate({wanted.range.size}, each.options),
                     source);
          continue;
        }
        const auto& [from, range] = parts.front();
        copies_.push_back({from, wanted.rank, c10::multiply_integers(each.sizes), each.options,
                           from == self_ ? source(param.piece_with(range)) : at::Tensor(),
                           tensors[key] = allocate(each.sizes, each.options)});
      }
      made.state[name] = is_own ? field.fill(tensors) : c10::IValue();
    }
    if (is_own) {
      moved.pieces.push_back(std::move(made));
    }
  }

  ShardStore& store_;
  const int self_;
  std::vector<Moved> moved_;
  std::vector<RangeCopy> copies_;
  std::size_t bytes_ = 0;
};

}  // namespace

std::optional<std::string> redistribute(Communicator& comm, ShardStore& store) {
  const c10::NoGradGuard no_grad;
  std::vector<ManagedParam>& params = store.params();
  for (ManagedParam& param : params) {
    for (Piece& piece : param.pieces) {
      piece.gradient.reset();
    }
  }
  std::optional<std::string> lost;
  comm.run("the division of the trainer's state", [&](const CallScope& scope) {
    const Holdings holdings = exchange_holdings(scope, store);
    for (std::size_t index = 0; index < params.size(); ++index) {
      if (!cover({0, params[index].spec.count}, holdings[index], 0)) {
        lost = params[index].name;
        return;
      }
    }
    const std::vector<StateForm> forms = exchange_forms(scope, store, holdings);
    MoveBatch batch(store);
    for (std::size_t index = 0; index < params.size(); ++index) {
      batch.add(params[index], holdings[index], forms[index]);
      if (batch.is_full() || index + 1 == params.size()) {
        batch.run(scope);
      }
    }
    spread_weights(scope, store, std::vector(params.size(), true));
  });
  release_freed_memory();
  return lost;
}

void spread_gradients(const CallScope& scope, ShardStore& store, const std::vector<bool>& used) {
  if (store.size() == 1) {
    return;
  }
  ShardBatcher batcher;
  std::vector<RangeCopy> copies;
  for (std::size_t index = 0; index < used.size(); ++index) {
    ManagedParam& param = store.params()[index];
    const ShardSpec& spec = param.spec;
    const at::TensorOptions options = param.gradient_options();
    if (used[index] && store.level() == 0) {
      const Piece& whole = param.pieces.front();
      batcher.add(
          whole.gradient.scalar_type(), options.device(),
          {spec, whole.gradient, part_of(whole.gradient, whole.range, spec.range(store.rank()))});
      continue;
    }
    for (int owner = spec.first; used[index] && spec.is_owner(owner); ++owner) {
      const int backup = store.backup_of(owner);
      const bool has_piece = owner == store.rank() || backup == store.rank();
      const at::Tensor own =
          has_piece ? param.piece_with(spec.range(owner)).gradient : at::Tensor();
      copies.push_back({owner, backup, spec.range(owner).size, options, own, own});
    }
  }
  for (const ShardBatch& batch : batcher.all()) {
    all_gather_coalesced(scope, batch);
  }
  copy_ranges(scope, copies);
}

void spread_weights(const CallScope& scope, ShardStore& store, const std::vector<bool>& used) {
  if (store.updates_all_weights()) {
    return;
  }
  std::vector<std::pair<ManagedParam*, at::Tensor>> gathered;
  ShardBatcher batcher;
  std::size_t bytes = 0;
  const auto gather = [&] {
    for (const ShardBatch& batch : batcher.all()) {
      all_gather_coalesced(scope, batch);
    }
    await_results(*scope.info().job, store.device());
    for (const auto& [param, whole] : std::exchange(gathered, {})) {
      copy_values(param->parameter, whole);
    }
    batcher = {};
    bytes = 0;
  };
  for (std::size_t index = 0; index < used.size(); ++index) {
    ManagedParam& param = store.params()[index];
    const at::Tensor& parameter = param.parameter;
    if (!used[index] || param.spec.count == 0) {
      continue;
    }
    // An aborted call on a device may write anything, so there it must not reach this rank's
    // pieces.
    const at::Tensor whole =
        parameter.is_cpu() ? contiguous(parameter) : contiguous_copy(parameter);
    batcher.add(
        whole.scalar_type(), whole.device(),
        {param.spec, whole, part_of(whole, {0, param.spec.count}, param.spec.range(store.rank()))});
    if (!whole.is_same(parameter)) {
      gathered.emplace_back(&param, whole);
      bytes += whole.nbytes();
    }
    if (bytes >= kMovedBytes) {
      gather();
    }
  }
  gather();
}

void await_results(const Job& job, c10::Device device) {
  if (has_streams(device)) {
    synchronize(current_stream(device), Safeguard::Result);
    job.status().check();
  }
}

}  // namespace isograd::elastic
