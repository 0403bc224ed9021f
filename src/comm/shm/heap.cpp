#include "comm/shm/heap.h"

#include <fcntl.h>
#include <isograd/error.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "base/text.h"

namespace isograd {

namespace {

std::byte* mapped(void* result, std::size_t bytes) {
  if (result == MAP_FAILED) {
    throw_system_error(text("map ", bytes, " bytes of shared memory"));
  }
  return static_cast<std::byte*>(result);
}

}  // namespace

std::size_t page_bytes() {
  return static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
}

Mapping::Mapping(int file, Extent extent, Access access, Paging paging)
    : data_(mapped(
          ::mmap(nullptr, extent.bytes, access == Access::Read ? PROT_READ : PROT_READ | PROT_WRITE,
                 paging == Paging::AtOnce ? MAP_SHARED | MAP_POPULATE : MAP_SHARED, file,
                 static_cast<off_t>(extent.offset)),
          extent.bytes)),
      extent_(extent) {}

Mapping::Mapping(std::size_t bytes)
    : data_(
          mapped(::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0),
                 bytes)),
      extent_{.bytes = bytes} {}

Mapping& Mapping::operator=(Mapping&& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(extent_, other.extent_);
  return *this;
}

Mapping::~Mapping() {
  if (data_ != nullptr) {
    ::munmap(data_, extent_.bytes);
  }
}

void Mapping::grow(std::size_t bytes) {
  data_ = mapped(::mremap(data_, extent_.bytes, bytes, MREMAP_MAYMOVE), bytes);
  extent_.bytes = bytes;
}

void Mapping::replace(std::byte* address) && {
  mapped(::mremap(data_, extent_.bytes, extent_.bytes, MREMAP_MAYMOVE | MREMAP_FIXED, address),
         extent_.bytes);
  data_ = nullptr;
}

Heap::Heap() : file_(::memfd_create("isograd", MFD_CLOEXEC)) {
  if (!file_) {
    throw_system_error("create shared memory");
  }
}

// Without a reservation, a shortage would be a SIGBUS at first use.
void Heap::reserve(Extent extent) const {
  // Going past this limit would be a SIGXFSZ.
  if (rlimit limit{};
      ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && extent.offset + extent.bytes > limit.rlim_cur) {
    throw Error("The limit on the size of files (ulimit -f) leaves no room for shared memory.");
  }
  while (::fallocate(file(), 0, static_cast<off_t>(extent.offset),
                     static_cast<off_t>(extent.bytes)) != 0) {
    if (errno != EINTR) {
      throw_system_error(text("reserve ", extent.bytes, " bytes of shared memory"));
    }
  }
}

void Heap::unreserve(Extent extent) const {
  ::fallocate(file(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(extent.offset),
              static_cast<off_t>(extent.bytes));
}

Mapping Heap::make_block(std::size_t bytes, Mapping::Paging paging) {
  sweep();
  Extent extent{.bytes = round_up(std::max<std::size_t>(bytes, 1), page_bytes())};
  {
    const std::scoped_lock lock(mutex_);
    const auto offset = unused_.take(extent.bytes);
    if (!offset) {
      throw Error(text("Shared memory has no room for ", bytes, " bytes."));
    }
    extent.offset = *offset;
  }
  try {
    if (paging == Mapping::Paging::AtOnce) {
      reserve(extent);
    }
    return {file(), extent, Mapping::Access::ReadWrite, paging};
  } catch (...) {
    return_range(extent);
    throw;
  }
}

Mapping Heap::allocate(std::size_t bytes) {
  Mapping block = make_block(bytes, Mapping::Paging::AtOnce);
  add_block(block.data(), block.extent());
  return block;
}

Mapping Heap::allocate_sparse(std::size_t bytes) {
  Mapping block = make_block(bytes, Mapping::Paging::AtFirstUse);
  add_block(block.data(), block.extent());
  return block;
}

void Heap::free(Mapping block) {
  if (block && origin_.is_this_process()) {
    return_range(remove_block(block.data()));
  }
}

void Heap::overlay(std::byte* pages, std::size_t bytes) {
  Mapping block = make_block(bytes, Mapping::Paging::AtOnce);
  const Extent extent = block.extent();
  std::memcpy(block.data(), pages, bytes);
  try {
    std::move(block).replace(pages);
  } catch (...) {
    return_range(extent);
    throw;
  }
  add_block(pages, extent);
}

void Heap::remove_overlay(std::byte* pages) {
  if (origin_.is_this_process()) {
    const Extent extent = remove_block(pages);
    mapped(::mmap(pages, extent.bytes, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
           extent.bytes);
    return_range(extent);
  }
}

void Heap::add_block(const std::byte* address, Extent extent) {
  const std::scoped_lock lock(mutex_);
  blocks_.emplace(reinterpret_cast<std::uintptr_t>(address), extent);
}

Extent Heap::remove_block(const std::byte* address) {
  const std::scoped_lock lock(mutex_);
  return blocks_.extract(reinterpret_cast<std::uintptr_t>(address)).mapped();
}

void Heap::return_range(Extent extent) {
  unreserve(extent);
  const std::scoped_lock lock(mutex_);
  unused_.give_back(extent.offset, extent.bytes);
}

void Heap::free_when(std::vector<Mapping> blocks, std::function<bool()> unread) {
  {
    const std::scoped_lock lock(mutex_);
    retired_.push_back({std::move(blocks), std::move(unread)});
  }
  sweep();
}

void Heap::sweep() {
  std::vector<Mapping> unread;
  {
    const std::scoped_lock lock(mutex_);
    for (auto entry = retired_.begin(); entry != retired_.end();) {
      if (entry->unread()) {
        std::ranges::move(entry->blocks, std::back_inserter(unread));
        entry = retired_.erase(entry);
      } else {
        ++entry;
      }
    }
  }
  for (Mapping& block : unread) {
    free(std::move(block));
  }
}

Location Heap::locate(const void* data, std::size_t bytes) {
  const auto begin = reinterpret_cast<std::uintptr_t>(data);
  const std::scoped_lock lock(mutex_);
  auto block = blocks_.upper_bound(begin);
  if (block != blocks_.begin() &&
      std::prev(block)->first + std::prev(block)->second.bytes > begin) {
    --block;
  }
  if (data == nullptr || block == blocks_.end() || block->first >= begin + bytes) {
    return {};
  }
  const auto& [base, extent] = *block;
  const std::uintptr_t first = std::max(begin, base);
  return {.skipped = first - begin,
          .offset = extent.offset + (first - base),
          .bytes = std::min(begin + bytes, base + extent.bytes) - first};
}

}  // namespace isograd
