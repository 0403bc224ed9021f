#include "gradients/model.h"

#include <isograd/error.h>

#include <algorithm>
#include <unordered_set>

#include "base/text.h"
#include "comm/operation.h"
#include "compat/storage.h"
#include "gradients/param_layout.h"

namespace isograd {

std::vector<at::Tensor> Model::distinct_parameters() const {
  std::vector<at::Tensor> distinct;
  std::unordered_set<TensorId> seen;
  for (const at::Tensor& parameter : tensors().parameters) {
    if (seen.insert(id_of(parameter)).second) {
      distinct.push_back(parameter);
    }
  }
  return distinct;
}

ParameterSnapshot::ParameterSnapshot(const Model& model) {
  const std::vector<at::Tensor> listed = model.tensors().parameters;
  const std::vector<std::string> names = model.names().parameters;
  std::unordered_set<TensorId> seen;
  for (std::size_t i = 0; i < listed.size(); ++i) {
    const at::Tensor& tensor = listed[i];
    if (!is_sealed(tensor)) {
      check_readable(text("Data parallel, for the parameter ", names[i], ",").c_str(), tensor);
    }
    if (!tensor.is_leaf()) {
      throw UsageError(text("The parameter ", names[i],
                            " is computed from other tensors, so it gets no gradient. Detach it."));
    }
    if (!tensor.is_cpu() && !device_.is_cpu() && tensor.device() != device_) {
      throw UsageError(text("The parameter ", names[i], " is on ", tensor.device(),
                            ", and an earlier one on ", device_, ". Give each rank one device."));
    }
    device_ = tensor.is_cpu() ? device_ : tensor.device();
    listings_.push_back({id_of(tensor), stored_dtype(tensor), tensor.device(),
                         c10::DimVector(tensor.sizes()), c10::DimVector(tensor.strides())});
    if (seen.insert(id_of(tensor)).second) {
      parameters_.push_back(tensor);
      names_.push_back(names[i]);
    }
  }
}

bool ParameterSnapshot::matches(const std::vector<at::Tensor>& listed) const {
  return std::ranges::equal(listings_, listed, [](const Listing& then, const at::Tensor& now) {
    return then.tensor == id_of(now) && then.dtype == stored_dtype(now) &&
           then.device == now.device() && now.sizes().equals(then.sizes) &&
           now.strides().equals(then.strides);
  });
}

}  // namespace isograd
