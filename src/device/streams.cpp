#include "device/streams.h"

#include <ATen/DeviceAccelerator.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>

#include "compat/accelerator.h"
#include "compat/storage.h"

namespace isograd {

bool has_streams(c10::Device device) {
  return !device.is_cpu() && at::accelerator::isAccelerator(device.type());
}

bool is_lazy(c10::Device device) {
  return device.is_lazy() || device.is_xla();
}

c10::Stream current_stream(c10::Device device) {
  return stream_of(device);
}

c10::Stream side_stream(c10::Device device) {
  return pooled_stream(device);
}

EventPtr record_event(c10::Stream stream) {
  EventPtr event(new c10::Event(stream.device_type()), [device = stream.device()](c10::Event* old) {
    try {
      const c10::DeviceGuard guard(device);
      delete old;
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the device has gone.
    }
  });
  event->record(stream);
  return event;
}

bool has_ended(const c10::Event& event) {
  const c10::DeviceGuard guard({event.device_type(), event.device_index()});
  return event.query();
}

void wait_on_host(const c10::Event& event) {
  const c10::DeviceGuard guard({event.device_type(), event.device_index()});
  event.synchronize();
}

// The three functions that order streams are weak, so the compiler inlines none of them and every
// call goes through the dynamic linker. The stream tests can then stand between the library and
// these definitions, and show that they would notice a missing call.

[[gnu::weak]] void synchronize(c10::Stream stream, Safeguard /*reason*/) {
  stream.synchronize();
}

[[gnu::weak]] void wait_event(c10::Stream stream, const c10::Event& event, Safeguard /*reason*/) {
  event.block(stream);
}

[[gnu::weak]] void record_stream(const at::Tensor& tensor, c10::Stream stream) {
  if (!tensor.defined() || tensor.device() != stream.device()) {
    return;
  }
  if (tensor.is_sparse()) {
    record_stream(tensor._indices(), stream);
    record_stream(tensor._values(), stream);
  } else if (tensor.has_storage() && !is_sealed(tensor)) {
    record_use(whole_of(tensor.storage()), stream);
  }
}

void wait_stream(c10::Stream stream, c10::Stream earlier, Safeguard reason) {
  if (stream != earlier) {
    wait_event(stream, *record_event(earlier), reason);
  }
}

void record_stream(const at::Tensor& tensor) {
  if (tensor.defined() && has_streams(tensor.device())) {
    record_stream(tensor, current_stream(tensor.device()));
  }
}

void StreamSet::add() {
  if (const c10::Stream current = current_stream(device_);
      std::ranges::find(streams_, current) == streams_.end()) {
    streams_.push_back(current);
  }
}

bool StreamSet::join() {
  add();
  const c10::Stream current = current_stream(device_);
  for (const c10::Stream stream : streams_) {
    wait_stream(current, stream, Safeguard::Gradients);
  }
  return streams_.size() > 1;
}

void StreamSet::narrow() {
  streams_ = {current_stream(device_)};
}

}  // namespace isograd
