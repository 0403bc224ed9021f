#include "sharding/weight_copies.h"

#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>

#include <mutex>

#include "base/text.h"
#include "compat/tensor.h"
#include "device/tensors.h"
#include "gradients/replicas.h"

namespace isograd {
namespace {

void warn_of_lost_edit() {
  warn(
      "A tensor of a state_dict was edited, but the sharded weights had changed since it was made, "
      "so the edit does not reach the model. Use load_state_dict if it should, and a clone if "
      "not.");
}

}  // namespace

std::uint64_t checksum_in_place(const at::Tensor& weights) {
  const at::Tensor flat = flat_view(weights, 0, {weights.numel()});
  return flat.is_cpu() ? checksum(flat) : sum_of_bits(flat).item<std::int64_t>();
}

struct WeightCopies::Copy {
  /// Returns by how much the checksum has changed since the last search.
  std::uint64_t search() {
    const std::uint64_t before = std::exchange(checksum, checksum_in_place(values));
    return checksum - before;
  }

  void on_drop() noexcept {
    const std::scoped_lock lock(mutex);
    if (--holders > 0) {
      return;
    }
    try {
      if (checksum_in_place(values) == checksum) {
        values.reset();
      } else if (has_expired) {
        warn_of_lost_edit();
      }
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): `take_edit` searches again.
    }
  }

  std::mutex mutex;
  at::Tensor values;
  std::uint64_t checksum = 0;
  /// How many of the user's storages are on `values`, and the newest one's version counter.
  int holders = 0;
  VersionCounter version{0};
  std::uint32_t searched_version = 0;
  bool has_expired = false;
};

at::Tensor WeightCopies::lend(const at::Tensor& weights) {
  const c10::InferenceMode ordinary(false);
  const std::uint64_t checksum = checksum_in_place(weights);
  if (current_ && current_->checksum != checksum) {
    expire();
  }
  const std::shared_ptr<Copy> copy = current_ ? current_ : std::make_shared<Copy>();
  const std::scoped_lock lock(copy->mutex);
  if (!copy->values.defined()) {
    copy->values = alias_of(weights).clone();
    copy->checksum = checksum;
  }
  const at::Tensor& values = copy->values;
  at::Tensor lent = at::from_blob(
      values.data_ptr(), values.sizes(), values.strides(), [copy](void*) { copy->on_drop(); },
      values.options(), values.device());
  ++copy->holders;
  copy->version = version_counter_of(lent);
  current_ = copy;
  return lent;
}

at::Tensor WeightCopies::take_edit(const at::Tensor& weights) {
  std::erase_if(expired_, [](const std::weak_ptr<Copy>& each) { return each.expired(); });
  for (const std::weak_ptr<Copy>& each : expired_) {
    if (const std::shared_ptr<Copy> copy = each.lock()) {
      const std::scoped_lock lock(copy->mutex);
      const std::uint32_t version = copy->version.current_version();
      if (std::exchange(copy->searched_version, version) != version && copy->holders > 0 &&
          copy->search() != 0) {
        warn_of_lost_edit();
      }
    }
  }
  const std::shared_ptr<Copy> copy = current_;
  if (!copy) {
    return {};
  }
  std::unique_lock lock(copy->mutex);
  if (copy->holders == 0) {
    current_.reset();
  }
  const std::uint64_t change = copy->values.defined() ? copy->search() : 0;
  if (change == 0) {
    return {};
  }
  if (weights.defined() && checksum_in_place(weights) != copy->checksum - change) {
    warn_of_lost_edit();
    lock.unlock();
    expire();
    return {};
  }
  change_ += change;
  return copy->values;
}

void WeightCopies::expire() {
  if (const std::shared_ptr<Copy> copy = std::exchange(current_, nullptr)) {
    const std::scoped_lock lock(copy->mutex);
    copy->has_expired = true;
    expired_.push_back(copy);
  }
}

}  // namespace isograd
