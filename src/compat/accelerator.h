#pragma once

// Streams and the caching allocator of any accelerator, without that accelerator's headers.

#include <c10/core/Storage.h>
#include <c10/core/Stream.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace isograd {

/// The calling thread's current stream on `device`.
inline c10::Stream stream_of(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

/// A stream of high priority from LibTorch's pool.
inline c10::Stream pooled_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type())
      .getStreamFromGlobalPool(device, /*isHighPriority=*/true);
}

/// Keeps the allocator from reusing `storage`'s memory, once it is freed, until the work that
/// `stream` then has is done.
inline void record_use(const c10::Storage& storage, c10::Stream stream) {
  c10::impl::VirtualGuardImpl(stream.device_type())
      .recordDataPtrOnStream(storage.data_ptr(), stream);
}

}  // namespace isograd
