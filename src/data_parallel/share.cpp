#include "data_parallel/share.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/randperm.h>
#include <c10/util/hash.h>
#include <isograd/error.h>

#include <algorithm>

#include "base/text.h"
#include "compat/generator.h"

namespace isograd {
namespace {

std::uint64_t field_of(const c10::IValue& state, const std::string& name) {
  if (state.isGenericDict()) {
    const auto fields = state.toGenericDict();
    if (const auto found = fields.find(name); found != fields.end() && found->value().isInt()) {
      return found->value().toInt();
    }
  }
  throw UsageError(text("DistributedSampler got a state that lacks the int '", name,
                        "'. Give it the result of state_dict."));
}

}  // namespace

std::vector<std::size_t> EpochOrder::share_of(int rank, int ranks) const {
  const auto size = static_cast<std::int64_t>(dataset_size);
  // The generator reads only 32 bits of its seed, so all bits are mixed into those.
  const at::Generator generator =
      make_cpu_generator(c10::twang_mix64(c10::twang_mix64(options.seed) + epoch));
  const at::Tensor order =
      options.shuffle ? at::randperm(size, generator, at::kLong) : at::arange(size, at::kLong);
  const auto index = order.accessor<std::int64_t, 1>();
  std::vector<std::size_t> share;
  for (std::size_t position = start + rank; position < dataset_size; position += ranks) {
    share.push_back(index[static_cast<std::int64_t>(position)]);
  }
  return share;
}

c10::IValue EpochOrder::state_after(std::size_t consumed, int ranks) const {
  const std::size_t position =
      std::min(start + (std::min(consumed, dataset_size) * ranks), dataset_size);
  c10::Dict<std::string, std::int64_t> state;
  state.insert("epoch", static_cast<std::int64_t>(epoch));
  state.insert("position", static_cast<std::int64_t>(position));
  state.insert("dataset_size", static_cast<std::int64_t>(dataset_size));
  state.insert("shuffle", options.shuffle ? 1 : 0);
  state.insert("seed", static_cast<std::int64_t>(options.seed));
  return state;
}

EpochOrder EpochOrder::resumed(const c10::IValue& state) const {
  const std::uint64_t position = field_of(state, "position");
  const std::uint64_t saved_size = field_of(state, "dataset_size");
  if (position > saved_size) {
    throw UsageError("DistributedSampler got a state whose position is outside its data set.");
  }
  const auto require_same = [&](const char* name, std::uint64_t own) {
    if (const std::uint64_t saved = field_of(state, name); saved != own) {
      throw UsageError(text("DistributedSampler has a ", name, " of ", own,
                            ", but was saved within an epoch with ", saved,
                            ". Make it as it was, or call set_epoch instead."));
    }
  };
  if (position > 0 && position < saved_size) {
    require_same("dataset_size", dataset_size);
    require_same("shuffle", options.shuffle ? 1 : 0);
    if (options.shuffle) {
      require_same("seed", options.seed);
    }
  }
  const bool is_over = position > 0 && position == saved_size;
  return {dataset_size, options, field_of(state, "epoch"), is_over ? dataset_size : position};
}

}  // namespace isograd
