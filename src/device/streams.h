#pragma once

// Streams and events on any accelerator, without that accelerator's headers.

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <cstdint>
#include <memory>
#include <vector>

namespace isograd {

/// Whether the device runs kernels on streams, as CUDA does. `current_stream` and `side_stream`
/// need such a device.
bool has_streams(c10::Device device);
/// Whether the device records operations to compile later, as XLA does. Its tensors have no memory
/// to share, and their views are emulated.
bool is_lazy(c10::Device device);

c10::Stream current_stream(c10::Device device);
/// A stream of high priority from LibTorch's pool.
c10::Stream side_stream(c10::Device device);

using EventPtr = std::shared_ptr<c10::Event>;
/// An event that ends when the work that is now on `stream` has ended.
EventPtr record_event(c10::Stream stream);
/// Poll and wait for an event. Both, like dropping an `EventPtr`, first select the event's device:
/// on a thread that has selected none, CUDA would take memory on device 0.
bool has_ended(const c10::Event& event);
void wait_on_host(const c10::Event& event);

/// Why work on one stream must wait for another. The library treats all reasons alike. They let a
/// test leave out the waits for one reason, and show that the result is then wrong.
enum class Safeguard : std::uint8_t {
  /// Communication waits for the work that made its input.
  Input,
  /// The caller's work waits for the communication whose result it uses.
  Result,
  /// A bucket is packed after the work that made its gradients.
  Gradients,
  /// Memory is not reused while a stream other than the one that allocated it still uses it.
  Memory,
};

/// Makes later work on `stream` wait for `event`, or for the work that is now on `earlier`. The
/// host does not wait.
void wait_event(c10::Stream stream, const c10::Event& event, Safeguard reason);
void wait_stream(c10::Stream stream, c10::Stream earlier, Safeguard reason);
/// Blocks the host until `stream` is idle, which orders its work before later work on any stream.
void synchronize(c10::Stream stream, Safeguard reason);
/// Tells the allocator that `stream` uses `tensor`, which may be undefined, sparse or on the CPU.
void record_stream(const at::Tensor& tensor, c10::Stream stream);
/// The same for the current stream of the tensor's device, if it has streams.
void record_stream(const at::Tensor& tensor);

/// The streams that have worked on some tensors of one accelerator.
class StreamSet {
 public:
  explicit StreamSet(c10::Device device) : device_(device) {}

  /// Adds the current stream.
  void add();
  /// Adds the current stream, and makes it wait for the others. Returns whether there are others.
  bool join();
  /// Forgets all streams but the current one. Call `join` first.
  void narrow();

  [[nodiscard]] c10::Device device() const { return device_; }
  [[nodiscard]] const std::vector<c10::Stream>& streams() const { return streams_; }

 private:
  c10::Device device_;
  std::vector<c10::Stream> streams_;
};

}  // namespace isograd
