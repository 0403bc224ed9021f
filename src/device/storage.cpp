#include "device/storage.h"

namespace isograd {
namespace {

void release_whole(void* whole) {
  delete static_cast<c10::Storage*>(whole);
}

}  // namespace

c10::Storage part_of(const c10::Storage& whole, void* address, std::size_t bytes) {
  return {c10::Storage::use_byte_size_t(), bytes,
          c10::DataPtr(address, new c10::Storage(whole), &release_whole, whole.device())};
}

bool is_part(const c10::Storage& storage) {
  return storage && storage.data_ptr().get_deleter() == &release_whole;
}

c10::Storage whole_of(const c10::Storage& storage) {
  return is_part(storage) ? *static_cast<c10::Storage*>(storage.data_ptr().get_context()) : storage;
}

}  // namespace isograd
