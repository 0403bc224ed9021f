#pragma once

// Stream order on any accelerator, with no header of its own.

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <cstdint>
#include <memory>
#include <vector>

namespace isograd {

/// Whether the device runs kernels on streams, as CUDA does. Those that return a stream need one.
bool has_streams(c10::Device device);
/// Whether the device records operations to compile later, as XLA does. Its tensors have no memory
/// to share, and their views are emulated.
bool is_lazy(c10::Device device);

c10::Stream current_stream(c10::Device device);
/// A stream of high priority from LibTorch's pool.
c10::Stream side_stream(c10::Device device);

using EventPtr = std::shared_ptr<c10::Event>;
/// An event that ends when the work now on `stream` has.
EventPtr record_event(c10::Stream stream);
/// These, and dropping an `EventPtr`, are safe on a thread that has chosen no device, where CUDA
/// would otherwise take memory on device 0.
bool has_ended(const c10::Event& event);
void wait_on_host(const c10::Event& event);

/// Why work on one stream must wait for another. The library treats all reasons alike. They let a
/// test leave out the waits for one reason, and show that the result is then wrong.
enum class Safeguard : std::uint8_t {
  /// Communication follows the work that made its input.
  Input,
  /// The caller's work follows the communication whose result it uses.
  Result,
  /// A bucket is packed after the work that made its gradients.
  Gradients,
  /// Memory is not reused while another stream than its own uses it.
  Memory,
};

/// Puts `stream`'s later work behind `event`. The host does not wait.
void wait_event(c10::Stream stream, const c10::Event& event, Safeguard reason);
void wait_stream(c10::Stream stream, c10::Stream earlier, Safeguard reason);
/// Puts all later work on any stream behind that now on `stream`, by blocking.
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
  /// Adds the current stream, and puts it behind the others. Returns whether there are any.
  bool join();
  /// Keeps only the current stream, which must have joined the others.
  void narrow();

  [[nodiscard]] c10::Device device() const { return device_; }
  [[nodiscard]] const std::vector<c10::Stream>& streams() const { return streams_; }

 private:
  c10::Device device_;
  std::vector<c10::Stream> streams_;
};

}  // namespace isograd
