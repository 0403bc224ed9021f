#include "comm/tensor_pool.h"

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>

#include "comm/communicator.h"
#include "comm/shm/host.h"
#include "compat/cpu_allocator.h"
#include "compat/tensor.h"

namespace isograd {
namespace {

bool may_pool(const Communicator& comm) {
  return comm.reads_in_place() && comm.context().settings.pool &&
         wrap_cpu_allocator(release_shared);
}

}  // namespace

TensorPool::TensorPool(const Communicator& comm, std::size_t capacity) {
  if (capacity > 0 && may_pool(comm)) {
    arena_.emplace(comm.context().host->heap(), capacity);
  }
}

void* TensorPool::allocate(std::size_t bytes) const {
  return arena_ ? arena_->allocate(bytes) : nullptr;
}

at::Tensor TensorPool::empty(at::IntArrayRef sizes, const at::TensorOptions& options) const {
  const std::size_t bytes = c10::multiply_integers(sizes) * options.dtype().itemsize();
  const bool suits = is_enabled() && options.device().is_cpu() && bytes >= kSmallest &&
                     wrap_cpu_allocator(release_shared);
  void* data = suits ? allocate(bytes) : nullptr;
  return data != nullptr ? tensor_on(cpu_storage_on(data, bytes), options, sizes)
                         : at::empty(sizes, options);
}

bool is_pooled(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.has_storage() &&
         tensor.storage().nbytes() >= TensorPool::kSmallest &&
         is_arena_block(tensor.storage().data_ptr().get());
}

void share_in_place(const Communicator& comm, const at::Tensor& tensor) {
  if (tensor.is_cpu() && tensor.nbytes() >= TensorPool::kSmallest && may_pool(comm) &&
      watch_release(tensor.storage())) {
    overlay_allocation(comm.context().host->heap(), tensor.storage().mutable_data(),
                       tensor.data_ptr(), tensor.nbytes());
  }
}

}  // namespace isograd
