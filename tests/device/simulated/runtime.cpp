// Makes the simulated device LibTorch's PrivateUse1 accelerator: its streams, events and memory.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <cstring>
#include <deque>
#include <mutex>
#include <set>
#include <vector>

#include "device/simulated/scheduler.h"

namespace isograd::testing::simulated {
namespace {

/// All bits set, which is NaN in every type of float.
constexpr unsigned char kPoison = 0xff;

/// Never reused, so that a late kernel reads poison instead of crashing.
struct Block {
  std::vector<unsigned char> bytes;
  /// The one that it was allocated on, and those recorded since.
  std::set<c10::StreamId> streams;
  std::atomic<std::size_t> busy_streams{0};
};

std::mutex blocks_mutex;

/// A caching allocator hands a block out again at once on its own stream, and only waits for the
/// streams that were recorded. The poison stands for the next owner's first write.
void release(void* context) {
  auto* block = static_cast<Block*>(context);
  std::unique_lock lock(blocks_mutex);
  const std::set<c10::StreamId> streams = block->streams;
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
    static auto* const blocks = new std::deque<Block>;
    const std::scoped_lock lock(blocks_mutex);
    Block& block = blocks->emplace_back();
    block.bytes.assign(size, kPoison);
    block.streams.insert(current_stream());
    return {block.bytes.data(), &block, &release, kDevice};
  }

  void copy_data(void* to, const void* from, std::size_t count) const override {
    enqueue(current_stream(), [=] { std::memcpy(to, from, count); });
  }
};

c10::Stream stream_of(c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, kDevice, id);
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Stream = c10::Stream;

  c10::DeviceType type() const override { return kDevice.type(); }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  Device exchangeDevice(Device /*device*/) const override { return kDevice; }
  Device getDevice() const override { return kDevice; }
  void setDevice(Device /*device*/) const override {}
  void uncheckedSetDevice(Device /*device*/) const noexcept override {}

  Stream getStream(Device /*device*/) const override { return stream_of(current_stream()); }
  Stream getDefaultStream(Device /*device*/) const override { return stream_of(0); }
  Stream getStreamFromGlobalPool(Device /*device*/, bool /*high_priority*/) const override {
    return stream_of(new_stream());
  }
  Stream exchangeStream(Stream stream) const override {
    return stream_of(std::exchange(current_stream(), stream.id()));
  }
  bool queryStream(const Stream& stream) const override { return has_passed(end_of(stream.id())); }
  void synchronizeStream(const Stream& stream) const override { host_wait(end_of(stream.id())); }
  void synchronizeDevice(const c10::DeviceIndex /*index*/) const override { host_wait_for_all(); }

  void record(void** event, const Stream& stream, const c10::DeviceIndex /*index*/,
              const c10::EventFlag /*flag*/) const override {
    delete static_cast<Point*>(std::exchange(*event, new Point(end_of(stream.id()))));
  }
  void destroyEvent(void* event, const c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Point*>(event);
  }
  void block(void* event, const Stream& stream) const override {
    enqueue_wait(stream.id(), *static_cast<Point*>(event));
  }
  bool queryEvent(void* event) const override { return has_passed(*static_cast<Point*>(event)); }
  void synchronizeEvent(void* event) const override { host_wait(*static_cast<Point*>(event)); }

  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& stream) const override {
    if (data.get_deleter() == &release) {
      const std::scoped_lock lock(blocks_mutex);
      static_cast<Block*>(data.get_context())->streams.insert(stream.id());
    }
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex /*index*/) const override {
    static const at::Generator generator = at::detail::createCPUGenerator();
    return generator;
  }
};

// Autograd counts the devices once, so this must come before any backward pass.
[[maybe_unused]] const bool kRegistered = [] {
  static Guard guard;
  static Hooks hooks;
  static Allocator allocator;
  c10::register_privateuse1_backend("simulated");
  const c10::impl::DeviceGuardImplRegistrar registrar(c10::kPrivateUse1, &guard);
  at::RegisterPrivateUse1HooksInterface(&hooks);
  c10::SetAllocator(c10::kPrivateUse1, &allocator);
  return true;
}();

}  // namespace
}  // namespace isograd::testing::simulated
