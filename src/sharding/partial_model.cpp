#include "sharding/partial_model.h"

#include <mutex>
#include <unordered_set>

namespace isograd {
namespace {

struct Registry {
  std::mutex mutex;
  std::unordered_multiset<const c10::TensorImpl*> parameters;
};

/// Never destroyed: a pipeline with static storage may outlive it.
Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

}  // namespace

PartialModel::PartialModel(std::vector<at::Tensor> parameters)
    : parameters_(std::move(parameters)) {
  const std::scoped_lock lock(registry().mutex);
  for (const at::Tensor& parameter : parameters_) {
    registry().parameters.insert(parameter.unsafeGetTensorImpl());
  }
}

PartialModel::~PartialModel() {
  const std::scoped_lock lock(registry().mutex);
  for (const at::Tensor& parameter : parameters_) {
    registry().parameters.extract(parameter.unsafeGetTensorImpl());
  }
}

bool PartialModel::has(const at::Tensor& parameter) {
  const std::scoped_lock lock(registry().mutex);
  return registry().parameters.contains(parameter.unsafeGetTensorImpl());
}

}  // namespace isograd
