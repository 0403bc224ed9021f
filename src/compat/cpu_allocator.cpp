#include "compat/cpu_allocator.h"

#include <c10/core/CPUAllocator.h>

#include <atomic>

namespace isograd {
namespace {

std::atomic<ReleaseHook> release_hook = nullptr;
std::atomic<AllocationHook> allocation_hook = nullptr;

void release(void* data) {
  if (release_hook.load()(data)) {
    c10::profiledCPUMemoryReporter().Delete(data);
  } else {
    c10::GetDefaultCPUAllocator()->raw_deallocate(data);
  }
}

c10::DataPtr pointer_to(void* data, std::size_t bytes) {
  c10::profiledCPUMemoryReporter().New(data, bytes);
  return {data, data, &release, c10::kCPU};
}

class WrappedAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    const AllocationHook hook = allocation_hook.load(std::memory_order_relaxed);
    void* data = hook != nullptr ? hook(bytes) : nullptr;
    return data != nullptr ? pointer_to(data, bytes)
                           : c10::GetDefaultCPUAllocator()->allocate(bytes);
  }
  /// oneDNN keeps only the address of its memory, and frees it with this.
  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

/// Never destroyed, because storages refer to it.
c10::Allocator* wrapper() {
  static auto* const instance = new WrappedAllocator;
  return instance;
}

}  // namespace

bool wrap_cpu_allocator(ReleaseHook release) {
  if (c10::GetCPUAllocator() == c10::GetDefaultCPUAllocator()) {
    release_hook = release;
    // With the lowest priority, so that the program can still replace it.
    c10::SetCPUAllocator(wrapper(), /*priority=*/0);
  }
  return c10::GetCPUAllocator() == wrapper();
}

void set_allocation_hook(AllocationHook allocate) {
  allocation_hook = allocate;
}

c10::Storage cpu_storage_on(void* data, std::size_t bytes) {
  return {c10::Storage::use_byte_size_t(), bytes, pointer_to(data, bytes), wrapper(),
          /*resizable=*/true};
}

bool watch_release(const c10::Storage& storage) {
  c10::DataPtr& pointer = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  return pointer.get() == pointer.get_context() &&
         (pointer.get_deleter() == &release ||
          pointer.compare_exchange_deleter(c10::GetDefaultCPUAllocator()->raw_deleter(), &release));
}

}  // namespace isograd
