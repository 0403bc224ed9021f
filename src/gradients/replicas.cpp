#include "gradients/replicas.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/flatten_dense_tensors.h>
#include <ATen/ops/full.h>
#include <ATen/ops/unflatten_dense_tensors.h>
#include <c10/core/GradMode.h>
#include <c10/util/hash.h>
#include <isograd/error.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

#include <cstring>
#include <map>

#include "base/text.h"
#include "compat/storage.h"
#include "device/streams.h"
#include "device/tensors.h"

namespace isograd {
namespace {

/// Smaller tensors are broadcast together, in buckets of about this size.
constexpr std::size_t kBroadcastBytes = std::size_t{1} << 20;

/// One copy of each element that `tensor` has memory for.
at::Tensor without_expansion(const at::Tensor& tensor) {
  at::Tensor result = tensor;
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.stride(dim) == 0 && tensor.size(dim) > 1) {
      result = alias_of(result).narrow(dim, 0, 1);
    }
  }
  return result;
}

void broadcast_on_cpu(const CallScope& scope, std::span<const at::Tensor> tensors,
                      std::size_t bytes, int root) {
  const bool sending = scope.info().rank == root;
  const at::Tensor bucket = at::empty({static_cast<std::int64_t>(bytes)}, at::kByte);
  auto* position = static_cast<std::byte*>(bucket.data_ptr());
  if (!sending) {
    scope.perform(Operation::broadcast(scope.info(), bucket, root));
  }
  for (const at::Tensor& tensor : tensors) {
    const at::Tensor dense = contiguous(tensor);
    if (sending) {
      std::memcpy(position, dense.const_data_ptr(), dense.nbytes());
    } else {
      std::memcpy(dense.data_ptr(), position, dense.nbytes());
      if (!dense.is_same(tensor)) {
        alias_of(tensor).copy_(dense);
      }
    }
    position += dense.nbytes();
  }
  if (sending) {
    scope.perform(Operation::broadcast(scope.info(), bucket, root));
  }
}

/// The tensors have one dtype and device.
void broadcast_on_device(const CallScope& scope, const std::vector<at::Tensor>& tensors, int root) {
  const at::Tensor bucket = at::flatten_dense_tensors(tensors);
  scope.perform(Operation::broadcast(scope.info(), bucket, root));
  if (scope.info().rank == root) {
    return;
  }
  const std::vector<at::Tensor> parts = at::unflatten_dense_tensors(bucket, tensors);
  CopyBatch copies;
  for (std::size_t index = 0; index < parts.size(); ++index) {
    copies.add(tensors[index], parts[index]);
  }
  copies.finish();
}

/// Tensors that are broadcast together. On a device they have one dtype.
struct BroadcastBucket {
  std::vector<at::Tensor> tensors;
  std::size_t bytes = 0;

  void send(const CallScope& scope, int root) {
    if (!tensors.empty()) {
      tensors.front().is_cpu() ? broadcast_on_cpu(scope, tensors, bytes, root)
                               : broadcast_on_device(scope, tensors, root);
    }
    *this = {};
  }
};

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

void broadcast_tensors(const CallScope& scope, std::span<const at::Tensor> tensors, int root) {
  if (scope.info().size() == 1) {
    return;
  }
  const c10::NoGradGuard no_grad;
  std::map<at::ScalarType, BroadcastBucket> buckets;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.layout() != at::kStrided || tensor.numel() == 0 || is_sealed(tensor)) {
      continue;
    }
    check_readable("The broadcast of a model's state", tensor);
    at::Tensor distinct = without_expansion(tensor);
    // Each call makes a lazy device compile and run a graph.
    const std::size_t limit = is_lazy(tensor.device()) ? 64 * kBroadcastBytes : kBroadcastBytes;
    if (distinct.nbytes() >= limit) {
      scope.perform(Operation::broadcast(scope.info(), distinct, root));
      continue;
    }
    BroadcastBucket& bucket =
        buckets[tensor.is_cpu() ? at::ScalarType::Undefined : tensor.scalar_type()];
    bucket.bytes += distinct.nbytes();
    bucket.tensors.push_back(std::move(distinct));
    if (bucket.bytes >= limit) {
      bucket.send(scope, root);
    }
  }
  for (auto& [dtype, bucket] : buckets) {
    bucket.send(scope, root);
  }
}

}  // namespace isograd
