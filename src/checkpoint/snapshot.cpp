#include "checkpoint/snapshot.h"

#include <ATen/Parallel.h>
#include <ATen/ops/from_blob.h>
#include <sys/mman.h>

#include <mutex>

#include "base/process.h"
#include "base/text.h"
#include "checkpoint/elements.h"
#include "device/bytes.h"

namespace isograd::checkpoint {
namespace {

constexpr std::int64_t kCacheLine = 64;
/// Lets `extra` and `rank_state` grow a little without a new buffer. It takes no memory until used.
constexpr std::size_t kSpareBytes = std::size_t{1} << 20;

/// Memory that forked children do not inherit. A data loader's workers would keep its old pages,
/// and so double it at the next save.
struct SnapshotBuffer {
  explicit SnapshotBuffer(std::size_t needed)
      : bytes(needed + kSpareBytes),
        data(::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
    if (data == MAP_FAILED) {
      throw Error(text("There is no memory for a copy of ",
                       byte_size(static_cast<std::int64_t>(needed)), ". Use save instead."));
    }
    ::madvise(data, bytes, MADV_DONTFORK);
    ::madvise(data, needed, MADV_HUGEPAGE);
  }
  SnapshotBuffer(const SnapshotBuffer&) = delete;
  SnapshotBuffer& operator=(const SnapshotBuffer&) = delete;
  ~SnapshotBuffer() { ::munmap(data, bytes); }

  const Origin origin;
  const std::size_t bytes;
  void* const data;
};

std::int64_t room_for(const WriteItem& item, int rank) {
  return (item.bytes_for(rank) + kCacheLine - 1) / kCacheLine * kCacheLine;
}

/// As `copy_out`. One thread copies faster if it bypasses the cache.
void copy_range(const WriteItem& item, std::int64_t begin, const at::Tensor& copy) {
  const std::optional<std::string_view> plain = plain_bytes_of(item.tensor);
  if (plain && at::get_num_threads() == 1) {
    const std::string_view source = plain->substr(begin * item.stored.item_bytes(), copy.nbytes());
    copy_non_temporal(copy.data_ptr(), source.data(), source.size());
  } else {
    copy_out(item.tensor, begin, copy);
  }
}

/// Fresh memory would cost a page fault for each page, which takes longer than the copy.
std::shared_ptr<SnapshotBuffer> reused_buffer(std::size_t bytes) {
  static std::mutex mutex;
  static std::shared_ptr<SnapshotBuffer> kept;
  const std::scoped_lock lock(mutex);
  if (kept.use_count() != 1 || !kept->origin.is_this_process() || kept->bytes < bytes) {
    kept.reset();
    kept = make_process_local<SnapshotBuffer>(bytes);
  }
  return kept;
}

}  // namespace

void take_snapshot(WriteItems& items, int rank) {
  std::int64_t bytes = 0;
  for (const auto& [key, item] : items) {
    bytes += room_for(item, rank);
  }
  const std::shared_ptr<SnapshotBuffer> buffer = reused_buffer(bytes);
  auto* next = static_cast<std::byte*>(buffer->data);
  for (auto& [key, item] : items) {
    const ShardSpec::Range own = item.stored.spec.range(rank);
    const at::Tensor copy =
        at::from_blob(next, {own.size}, [buffer](void*) {}, at::dtype(item.stored.dtype->type));
    if (own.size > 0) {
      copy_range(item, own.begin - item.origin, copy);
    }
    item.tensor = copy;
    item.origin = own.begin;
    item.is_snapshot = true;
    next += room_for(item, rank);
  }
}

}  // namespace isograd::checkpoint
