#include "gradients/replicas.h"

#include <c10/util/hash.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/text.h"
#include "compat/storage.h"
#include "device/tensors.h"

namespace isograd {
namespace {

std::string describe_place(const at::Tensor& tensor) {
  return tensor.is_cpu() ? "" : text(" on ", tensor.device().type());
}

}  // namespace

std::vector<std::string> describe_parameters(const ParameterSnapshot& snapshot) {
  std::vector<std::string> lines;
  for (const at::Tensor& parameter : snapshot.parameters()) {
    lines.push_back(
        text("the parameter ", snapshot.name(lines.size()), " as ",
             name_of(parameter.scalar_type()), " ", parameter.sizes(), describe_place(parameter),
             parameter.is_contiguous() ? "" : text(" with strides ", parameter.strides())));
  }
  return lines;
}

std::vector<std::string> describe_buffers(const Model& model) {
  const std::vector<std::string> names = model.names().buffers;
  std::vector<std::string> lines;
  for (const at::Tensor& buffer : model.tensors().buffers) {
    lines.push_back(text("the buffer ", names[lines.size()], " as ", name_of(buffer.scalar_type()),
                         " ", buffer.sizes(), describe_place(buffer)));
  }
  return lines;
}

std::vector<std::string> describe_values(const ParameterSnapshot& snapshot) {
  std::vector<std::string> lines;
  for (const at::Tensor& parameter : snapshot.parameters()) {
    lines.push_back(text("the parameter ", snapshot.name(lines.size()), " with the checksum ",
                         std::hex, is_sealed(parameter) ? 0 : checksum(parameter)));
  }
  return lines;
}

std::uint64_t checksum(const at::Tensor& tensor) {
  const at::Tensor dense = contiguous(tensor.cpu());
  return XXH3_64bits(dense.const_data_ptr(), dense.nbytes());
}

std::uint32_t fingerprint(std::span<const at::Tensor> tensors) {
  std::size_t hash = tensors.size();
  for (const at::Tensor& tensor : tensors) {
    hash = c10::hash_combine(hash, static_cast<std::size_t>(tensor.scalar_type()));
    hash = c10::hash_combine(hash, static_cast<std::size_t>(tensor.device().type()));
    for (const std::int64_t size : tensor.sizes()) {
      hash = c10::hash_combine(hash, size);
    }
  }
  return XXH32(&hash, sizeof hash, 0);
}

}  // namespace isograd
