#include "sharding/half_updated.h"

#include <algorithm>
#include <cstdint>
#include <mutex>

#include "compat/tensor.h"

namespace isograd {
namespace {

struct HalfUpdatedTable {
  struct Entry {
    WeakTensor parameter;
    std::uint32_t version;
  };

  std::mutex mutex;
  std::vector<Entry> entries;
};

/// Never destroyed: a program may save as it exits.
HalfUpdatedTable& half_updated_table() {
  static auto* const instance = new HalfUpdatedTable;
  return *instance;
}

}  // namespace

void mark_half_updated(const std::vector<at::Tensor>& parameters) {
  HalfUpdatedTable& table = half_updated_table();
  const std::scoped_lock lock(table.mutex);
  for (const at::Tensor& parameter : parameters) {
    if (const VersionCounter counter = version_counter_of(parameter); counter.enabled()) {
      table.entries.push_back({WeakTensor(parameter), counter.current_version()});
    }
  }
}

bool is_half_updated(const at::Tensor& parameter) {
  HalfUpdatedTable& table = half_updated_table();
  const std::scoped_lock lock(table.mutex);
  return std::ranges::any_of(table.entries, [&](const HalfUpdatedTable::Entry& entry) {
    return entry.parameter.refers_to(parameter) &&
           entry.version == version_counter_of(parameter).current_version();
  });
}

}  // namespace isograd
