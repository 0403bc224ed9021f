#pragma once

// Storages that borrow their memory from another one, each with a use count of its own.

#include <ATen/core/Tensor.h>
#include <c10/core/Storage.h>

#include <memory>
#include <string>

namespace isograd {

/// A storage for the `bytes` of `whole` at `address`, which keeps `whole` alive. Its use count
/// tells whether any tensor still refers to that range.
c10::Storage part_of(const c10::Storage& whole, void* address, std::size_t bytes);
bool is_part(const c10::Storage& storage);
/// The storage that owns the memory, and that the allocator knows: `storage` itself unless it
/// borrows. Null for a sealed storage.
c10::Storage whole_of(const c10::Storage& storage);

/// Refers to a storage without keeping it alive.
class WeakStorage {
 public:
  WeakStorage() : impl_(c10::intrusive_ptr<c10::StorageImpl>()) {}
  explicit WeakStorage(const c10::Storage& storage) : impl_(storage.getWeakStorageImpl()) {}

  /// Null once the storage has been destroyed.
  [[nodiscard]] c10::Storage lock() const { return {impl_.lock()}; }

 private:
  c10::weak_intrusive_ptr<c10::StorageImpl> impl_;
};

/// An object that is attached to a sealed storage and lives as long as the storage does. A subclass
/// keeps whatever is needed to restore the values, such as this rank's shard.
class StorageOwner {
 public:
  virtual ~StorageOwner() = default;
};

/// A storage with no memory. While it is sealed, reading or writing any tensor on it throws an
/// error with `message`.
c10::Storage sealed_storage(std::size_t bytes, c10::Device device,
                            std::shared_ptr<StorageOwner> owner, std::string message);
/// Lends a storage from `sealed_storage` all of `memory`, until it is sealed again.
void unseal(const c10::Storage& storage, c10::Storage memory);
void seal(const c10::Storage& storage);

/// These take any tensor. The owner is null unless `sealed_storage` made the tensor's storage.
bool is_sealed(const at::Tensor& tensor);
StorageOwner* storage_owner(const at::Tensor& tensor);

}  // namespace isograd
