#include "comm/shm/heap.h"

#include <fcntl.h>
#include <isograd/error.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "base/text.h"

namespace isograd {

namespace {

/// Returns the pages of `extent` to the system. The range then reads as zeros.
void punch_hole(int file, Extent extent) {
  ::fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(extent.offset),
              static_cast<off_t>(extent.bytes));
}

/// Without a reservation, a shortage would be a SIGBUS at first use.
void reserve(int file, Extent extent) {
  // Going past this limit would be a SIGXFSZ.
  if (rlimit limit{};
      ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && extent.offset + extent.bytes > limit.rlim_cur) {
    throw Error("The limit on the size of files (ulimit -f) leaves no room for shared memory.");
  }
  while (::fallocate(file, 0, static_cast<off_t>(extent.offset),
                     static_cast<off_t>(extent.bytes)) != 0) {
    if (errno != EINTR) {
      throw_system_error(text("reserve ", extent.bytes, " bytes of shared memory"));
    }
  }
}

}  // namespace

Mapping::Mapping(int file, Extent extent, Access access) : extent_(extent) {
  const int protection = access == Access::Read ? PROT_READ : PROT_READ | PROT_WRITE;
  void* data = ::mmap(nullptr, extent.bytes, protection, MAP_SHARED | MAP_POPULATE, file,
                      static_cast<off_t>(extent.offset));
  if (data == MAP_FAILED) {
    throw_system_error(text("map ", extent.bytes, " bytes of shared memory"));
  }
  data_ = static_cast<std::byte*>(data);
}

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

Heap::Heap() : file_(::memfd_create("isograd", MFD_CLOEXEC)) {
  if (!file_) {
    throw_system_error("create shared memory");
  }
}

Mapping Heap::allocate(std::size_t bytes) {
  sweep();
  const auto page = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
  const Extent extent = take_range(std::max<std::size_t>((bytes + page - 1) / page, 1) * page);
  try {
    reserve(file(), extent);
    Mapping block(file(), extent, Mapping::Access::ReadWrite);
    const std::scoped_lock lock(mutex_);
    blocks_.emplace(reinterpret_cast<std::uintptr_t>(block.data()), extent);
    return block;
  } catch (...) {
    return_range(extent);
    throw;
  }
}

void Heap::free(Mapping block) {
  if (!block || !origin_.is_this_process()) {
    return;
  }
  {
    const std::scoped_lock lock(mutex_);
    blocks_.erase(reinterpret_cast<std::uintptr_t>(block.data()));
    ++frees_;
  }
  return_range(block.extent());
}

Extent Heap::take_range(std::uint64_t bytes) {
  const std::scoped_lock lock(mutex_);
  const auto first_fit = std::ranges::find_if(
      unused_, [&](const auto& range) { return range.second - range.first >= bytes; });
  if (first_fit == unused_.end()) {
    throw Error(text("Shared memory has no room for ", bytes, " bytes."));
  }
  const auto [begin, end] = *first_fit;
  unused_.erase(first_fit);
  if (begin + bytes < end) {
    unused_.emplace(begin + bytes, end);
  }
  return {begin, bytes};
}

void Heap::return_range(Extent extent) {
  punch_hole(file(), extent);
  const std::scoped_lock lock(mutex_);
  std::uint64_t end = extent.offset + extent.bytes;
  if (const auto after = unused_.extract(end)) {
    end = after.mapped();
  }
  const auto next = unused_.lower_bound(extent.offset);
  const bool extends_earlier = next != unused_.begin() && std::prev(next)->second == extent.offset;
  unused_[extends_earlier ? std::prev(next)->first : extent.offset] = end;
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

std::optional<Location> Heap::locate(const void* data, std::size_t bytes) {
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const std::scoped_lock lock(mutex_);
  const auto after = blocks_.upper_bound(address);
  if (after == blocks_.begin()) {
    return std::nullopt;
  }
  const auto& [base, extent] = *std::prev(after);
  if (address - base + bytes > extent.bytes) {
    return std::nullopt;
  }
  return Location{extent, address - base, frees_};
}

}  // namespace isograd
