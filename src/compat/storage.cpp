#include "compat/storage.h"

namespace isograd {
namespace {

struct StorageContext {
  c10::Storage whole;
  std::shared_ptr<StorageOwner> owner;
};

void delete_context(void* context) {
  delete static_cast<StorageContext*>(context);
}

c10::DataPtr& pointer_of(const c10::Storage& storage) {
  return storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
}

StorageContext* context_of(const c10::Storage& storage) {
  return storage ? pointer_of(storage).cast_context<StorageContext>(&delete_context) : nullptr;
}

StorageContext* context_of(const at::Tensor& tensor) {
  // The storage of a lazy tensor refuses to give an address, but its deleter can be read.
  const bool has_storage = tensor.defined() && tensor.has_storage();
  return has_storage ? context_of(tensor.unsafeGetTensorImpl()->unsafe_storage()) : nullptr;
}

// Older versions of LibTorch can set this private flag but not clear it. The arguments of an
// explicit instantiation are exempt from access checks.
bool& refuses_access(c10::StorageImpl& storage);
template <bool c10::StorageImpl::* Flag>
struct AccessFlag {
  friend bool& refuses_access(c10::StorageImpl& storage) { return storage.*Flag; }
};
template struct AccessFlag<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

void set_memory(const c10::Storage& storage, c10::Storage memory) {
  StorageContext* context = context_of(storage);
  if (context == nullptr) {
    return;  // A call such as share_memory_ has given it memory of its own.
  }
  void* address = memory ? memory.mutable_data() : nullptr;
  refuses_access(*storage.unsafeGetStorageImpl()) = !memory;
  context->whole = std::move(memory);
  storage.set_data_ptr_noswap(c10::DataPtr(address, pointer_of(storage).release_context(),
                                           &delete_context, storage.device()));
}

}  // namespace

c10::Storage part_of(const c10::Storage& whole, void* address, std::size_t bytes) {
  return {c10::Storage::use_byte_size_t(), bytes,
          c10::DataPtr(address, new StorageContext{whole}, &delete_context, whole.device())};
}

bool is_part(const c10::Storage& storage) {
  const StorageContext* context = context_of(storage);
  return context != nullptr && !context->owner;
}

c10::Storage whole_of(const c10::Storage& storage) {
  const StorageContext* context = context_of(storage);
  return context != nullptr ? context->whole : storage;
}

c10::Storage sealed_storage(std::size_t bytes, c10::Device device,
                            std::shared_ptr<StorageOwner> owner, std::string message) {
  c10::Storage storage(c10::Storage::use_byte_size_t(), bytes,
                       c10::DataPtr(nullptr, new StorageContext{.owner = std::move(owner)},
                                    &delete_context, device));
  storage.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(
      std::move(message));
  return storage;
}

void unseal(const c10::Storage& storage, c10::Storage memory) {
  set_memory(storage, std::move(memory));
}

void seal(const c10::Storage& storage) {
  set_memory(storage, {});
}

bool is_sealed(const at::Tensor& tensor) {
  const StorageContext* context = context_of(tensor);
  return context != nullptr && !context->whole;
}

StorageOwner* storage_owner(const at::Tensor& tensor) {
  const StorageContext* context = context_of(tensor);
  return context != nullptr ? context->owner.get() : nullptr;
}

}  // namespace isograd
