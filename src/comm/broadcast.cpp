#include "comm/broadcast.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/flatten_dense_tensors.h>
#include <ATen/ops/unflatten_dense_tensors.h>
#include <c10/core/GradMode.h>

#include <cstring>
#include <map>

#include "compat/storage.h"
#include "device/batches.h"
#include "device/streams.h"
#include "device/tensors.h"

namespace isograd {
namespace {

/// Smaller tensors are broadcast together, in batches of about this size.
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
  const at::Tensor flat = at::empty({static_cast<std::int64_t>(bytes)}, at::kByte);
  auto* position = static_cast<std::byte*>(flat.data_ptr());
  if (!sending) {
    scope.perform(Operation::broadcast(scope.info(), flat, root));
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
    scope.perform(Operation::broadcast(scope.info(), flat, root));
  }
}

/// The tensors have one dtype and device.
void broadcast_on_device(const CallScope& scope, const std::vector<at::Tensor>& tensors, int root) {
  const at::Tensor flat = at::flatten_dense_tensors(tensors);
  scope.perform(Operation::broadcast(scope.info(), flat, root));
  if (scope.info().rank == root) {
    return;
  }
  const std::vector<at::Tensor> parts = at::unflatten_dense_tensors(flat, tensors);
  CopyBatch copies;
  for (std::size_t index = 0; index < parts.size(); ++index) {
    copies.add(tensors[index], parts[index]);
  }
  copies.finish();
}

/// Tensors that are broadcast together. On a device they have one dtype.
struct BroadcastBatch {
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

}  // namespace

void broadcast_coalesced(const CallScope& scope, std::span<const at::Tensor> tensors, int root,
                         const char* what) {
  if (scope.info().size() == 1) {
    return;
  }
  const c10::NoGradGuard no_grad;
  std::map<at::ScalarType, BroadcastBatch> batches;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.layout() != at::kStrided || tensor.numel() == 0 || is_sealed(tensor)) {
      continue;
    }
    check_readable(what, tensor);
    at::Tensor distinct = without_expansion(tensor);
    // Each call makes a lazy device compile and run a graph.
    const std::size_t limit = is_lazy(tensor.device()) ? 64 * kBroadcastBytes : kBroadcastBytes;
    if (distinct.nbytes() >= limit) {
      scope.perform(Operation::broadcast(scope.info(), distinct, root));
      continue;
    }
    BroadcastBatch& batch =
        batches[tensor.is_cpu() ? at::ScalarType::Undefined : tensor.scalar_type()];
    batch.bytes += distinct.nbytes();
    batch.tensors.push_back(std::move(distinct));
    if (batch.bytes >= limit) {
      batch.send(scope, root);
    }
  }
  for (auto& [dtype, batch] : batches) {
    batch.send(scope, root);
  }
}

}  // namespace isograd
