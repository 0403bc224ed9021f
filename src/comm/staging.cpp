#include "comm/staging.h"

#include <ATen/ops/empty.h>

#include "compat/tensor.h"
#include "device/tensors.h"

namespace isograd {

HostCopy::HostCopy(const at::Tensor& tensor, Start start)
    : device_(tensor.device()), tensor_(alias_of(tensor)) {
  const bool streams = has_streams(device_);
  // A copy is asynchronous only if the host's memory is pinned.
  host_ = alias_of(at::empty(tensor.sizes(), at::dtype(tensor.dtype()).pinned_memory(streams)));
  if (start == Start::WithValues) {
    const UntrackedGuard untracked;
    host_.copy_(streams ? contiguous(tensor_) : tensor_.cpu(), /*non_blocking=*/streams);
  }
  if (streams) {
    last_use_ = record_event(current_stream(device_));
  }
}

void HostCopy::await() const {
  if (last_use_) {
    wait_on_host(*last_use_);
  }
}

void HostCopy::deliver() {
  const at::Tensor tensor = std::exchange(tensor_, {});
  const at::Tensor host = std::exchange(host_, {});
  if (!last_use_) {
    if (tensor.defined()) {
      copy_values(tensor, host.to(device_));
    }
    return;
  }
  const c10::Stream stream = current_stream(device_);
  wait_event(stream, *last_use_, Safeguard::Result);
  if (!tensor.defined()) {
    return;
  }
  record_stream(tensor, stream);
  const at::Tensor target =
      is_contiguous(tensor) ? alias_of(tensor) : at::empty(tensor.sizes(), tensor.options());
  target.copy_(host, /*non_blocking=*/true);
  if (!is_contiguous(tensor)) {
    copy_values(tensor, target);
  }
  last_use_ = record_event(stream);
}

StagedOperation::StagedOperation(const Operation& operation) : on_host_(operation) {
  using Start = HostCopy::Start;
  if (operation.input.defined()) {
    on_host_.input = input_.emplace(operation.input, Start::WithValues).host();
  }
  if (operation.output.defined()) {
    const bool in_place = operation.signature.kind == CollectiveKind::AllReduce;
    on_host_.output =
        output_.emplace(operation.output, in_place ? Start::WithValues : Start::Blank).host();
  }
}

const Operation& StagedOperation::await() const {
  if (input_) {
    input_->await();
  } else if (on_host_.signature.kind == CollectiveKind::AllReduce) {
    output_->await();
  }
  return on_host_;
}

void StagedOperation::deliver() {
  input_.reset();
  on_host_ = {};
  if (output_) {
    output_->deliver();
  }
}

}  // namespace isograd
