#include "device/simulated/memory.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <vector>

#include "device/simulated/device.h"
#include "device/simulated/scheduler.h"

namespace isograd::testing::simulated {
namespace {

/// All bits set, which is NaN in every type of float.
constexpr unsigned char kPoison = 0xff;

/// Never reused, so that a late kernel reads poison instead of crashing.
struct Block {
  std::vector<unsigned char> bytes;
  c10::StreamId home = 0;
  /// That one, and those recorded since.
  std::set<c10::StreamId> streams;
  std::atomic<std::size_t> busy_streams{0};
};

struct Memory {
  std::mutex mutex;
  std::deque<Block> blocks;
  /// What a real allocator would have in its cache: by stream and size, the work that each block's
  /// reuse has to wait for.
  std::multimap<std::pair<c10::StreamId, std::size_t>, std::vector<Point>> cache;
  std::size_t reserved = 0;
  std::atomic<bool> is_short{false};
  std::atomic<std::size_t> failing_size{SIZE_MAX};

  void reserve(std::size_t size) {
    const auto [begin, end] = cache.equal_range({current_stream(), size});
    const auto free = std::find_if(begin, end, [](const auto& cached) {
      return std::ranges::all_of(cached.second, has_passed);
    });
    if (free != end) {
      cache.erase(free);
    } else {
      reserved += size;
    }
  }
};

/// Never destroyed, as the streams' threads never end.
Memory& memory() {
  static auto* const instance = new Memory;
  return *instance;
}

/// A caching allocator hands a block out again at once on its own stream, and only waits for the
/// streams that were recorded. The poison stands for the next owner's first write.
void release(void* context) {
  auto* block = static_cast<Block*>(context);
  std::unique_lock lock(memory().mutex);
  const std::set<c10::StreamId> streams = block->streams;
  std::vector<Point> uses;
  for (const c10::StreamId stream : streams) {
    if (stream != block->home) {
      uses.push_back(end_of(stream));
    }
  }
  memory().cache.emplace(std::pair(block->home, block->bytes.size()), std::move(uses));
  lock.unlock();
  block->busy_streams = streams.size();
  for (const c10::StreamId stream : streams) {
    enqueue(stream, [block] {
      if (--block->busy_streams == 0) {
        std::ranges::fill(block->bytes, kPoison);
      }
    });
  }
}

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(std::size_t size) override {
    std::size_t failing = size;
    TORCH_CHECK_WITH(OutOfMemoryError,
                     !memory().failing_size.compare_exchange_strong(failing, SIZE_MAX),
                     "The simulated device is out of memory.");
    if (memory().is_short) {
      host_wait_for_all();
    }
    const std::scoped_lock lock(memory().mutex);
    memory().reserve(size);
    Block& block = memory().blocks.emplace_back();
    block.bytes.assign(size, kPoison);
    block.home = current_stream();
    block.streams.insert(block.home);
    return {block.bytes.data(), &block, &release, kDevice};
  }

  void copy_data(void* to, const void* from, std::size_t count) const override {
    enqueue(current_stream(), [=] { std::memcpy(to, from, count); });
  }
};

}  // namespace

c10::Allocator& device_allocator() {
  static Allocator instance;
  return instance;
}

void record_use(const c10::DataPtr& data, c10::StreamId stream) {
  if (data.get_deleter() == &release) {
    const std::scoped_lock lock(memory().mutex);
    static_cast<Block*>(data.get_context())->streams.insert(stream);
  }
}

std::size_t reserved_bytes() {
  const std::scoped_lock lock(memory().mutex);
  return memory().reserved;
}

void run_short_of_memory() {
  memory().is_short = true;
}

void fail_allocation_of(std::size_t bytes) {
  memory().failing_size = bytes;
}

}  // namespace isograd::testing::simulated
