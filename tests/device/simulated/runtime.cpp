// Makes the simulated device LibTorch's PrivateUse1 accelerator: its streams, events and memory.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>

#include "device/simulated/device.h"
#include "device/simulated/memory.h"
#include "device/simulated/scheduler.h"

namespace isograd::testing::simulated {
namespace {

std::atomic<bool> is_capturing{false};
std::atomic<bool> capture_is_spoilt{false};
std::atomic<bool> queries_fail{false};
thread_local bool may_query_during_capture = false;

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
  bool queryEvent(void* event) const override {
    TORCH_CHECK(!queries_fail, "The event cannot be queried.");
    if (is_capturing && !may_query_during_capture) {
      capture_is_spoilt = true;
    }
    return has_passed(*static_cast<Point*>(event));
  }
  void synchronizeEvent(void* event) const override { host_wait(*static_cast<Point*>(event)); }

  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& stream) const override {
    record_use(data, stream.id());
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
  c10::register_privateuse1_backend("simulated");
  const c10::impl::DeviceGuardImplRegistrar registrar(c10::kPrivateUse1, &guard);
  at::RegisterPrivateUse1HooksInterface(&hooks);
  c10::SetAllocator(c10::kPrivateUse1, &device_allocator());
  return true;
}();

}  // namespace

bool set_capturing(bool capturing) {
  is_capturing = capturing;
  return !capture_is_spoilt.exchange(false);
}

void allow_queries_on_this_thread() {
  may_query_during_capture = true;
}

void set_queries_failing(bool failing) {
  queries_fail = failing;
}

}  // namespace isograd::testing::simulated
