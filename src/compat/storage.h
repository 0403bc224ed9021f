#pragma once

// Storages that borrow their memory from another one, each with a use count of its own.

#include <ATen/core/Tensor.h>
#include <c10/core/Storage.h>

#include <memory>
#include <string>

namespace isograd {

/// Keeps `whole` alive.
c10::Storage part_of(const c10::Storage& whole, void* address, std::size_t bytes);
bool is_part(const c10::Storage& storage);
/// The storage that the allocator knows, which is `storage` itself unless it is a part. Null for a
/// sealed one.
c10::Storage whole_of(const c10::Storage& storage);

/// Has the values of a storage that can be sealed, and lives as long as it does.
class StorageOwner {
 public:
  virtual ~StorageOwner() = default;
};

/// A storage with no memory. While it is sealed, reading or writing any tensor on it throws an
/// error with `message`.
c10::Storage sealed_storage(std::size_t bytes, c10::Device device,
                            std::shared_ptr<StorageOwner> owner, std::string message);
/// Lends such a storage all of `memory`, until it is sealed again.
void unseal(const c10::Storage& storage, c10::Storage memory);
void seal(const c10::Storage& storage);

/// These take any tensor. The keeper is null unless `sealed_storage` made the tensor's storage.
bool is_sealed(const at::Tensor& tensor);
StorageOwner* storage_owner(const at::Tensor& tensor);

}  // namespace isograd
