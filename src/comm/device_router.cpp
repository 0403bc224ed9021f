#include "comm/device_router.h"

#include <c10/core/StreamGuard.h>
#include <isograd/error.h>

#include <vector>

#include "base/text.h"
#include "comm/call_sequencer.h"
#include "comm/staging.h"
#include "comm/transport.h"
#include "compat/storage.h"
#include "device/streams.h"
#include "job/job.h"

namespace isograd {

void DeviceRouter::make_link(const Operation& operation, const CollectiveCall& call) {
  if (link() != nullptr) {
    return;
  }
  host_.barrier(call);
  // Exact sums go through the host, because a device's library does not add in rank order.
  const Settings& settings = context_.settings;
  owned_link_ = std::make_unique<DeviceLink>(
      info_, operation.device(), settings.exact ? TransportChoice::Gloo : settings.transport);
  link_ = owned_link_.get();
}

const DeviceLink& DeviceRouter::checked_link(const Operation& operation) const {
  const DeviceLink& existing = *link();
  if (existing.device() != operation.device()) {
    throw UsageError(text(name_of(operation.signature.kind), " got a tensor on ",
                          operation.device(), ", but this rank has used the group with ",
                          existing.device(),
                          ". A group serves the CPU and one device of each rank."));
  }
  return existing;
}

const DeviceLink& DeviceRouter::connect(CallSequencer& sequencer, const Operation& operation,
                                        const char* purpose) {
  if (link() == nullptr) {
    const CollectiveCall call = sequencer.next(purpose, operation.signature);
    sequencer.run(call, [&] { make_link(operation, call); });
  }
  return checked_link(operation);
}

void DeviceRouter::perform_for_device(const Operation& operation, const CollectiveCall& call) {
  make_link(operation, call);
  if (Transport* transport = checked_link(operation).transport_for(operation.signature)) {
    operation.compare(host_, info_, call);
    operation.perform(*transport, info_, call);
    return;
  }
  StagedOperation staged(operation);
  staged.await().perform(host_, info_, call);
  staged.deliver();
}

CompletionPtr DeviceRouter::start(CallSequencer& sequencer, const Operation& operation,
                                  const char* purpose) {
  const DeviceLink& connected = connect(sequencer, operation, purpose);
  c10::OptionalStreamGuard guard;
  if (const auto stream = connected.stream()) {
    wait_stream(*stream, current_stream(connected.device()), Safeguard::Input);
    record_stream(operation.input, *stream);
    record_stream(operation.output, *stream);
    guard.reset_stream(*stream);
  }
  const CollectiveCall call = sequencer.next(purpose, operation.signature);
  return connected.transport_for(operation.signature) != nullptr
             ? launch_on_device(sequencer, operation, call)
             : start_through_host(sequencer, operation, call);
}

CompletionPtr DeviceRouter::launch_on_device(CallSequencer& sequencer, const Operation& operation,
                                             const CollectiveCall& call) {
  // The comparison is queued first, because the launch may block if the ranks' calls differ.
  const Operation without_tensors{.signature = operation.signature,
                                  .output_counts = operation.output_counts,
                                  .input_counts = operation.input_counts};
  CompletionPtr completion = sequencer.start(
      call, [this, without_tensors, call] { without_tensors.compare(host_, info_, call); });
  try {
    sequencer.execute([&] { operation.perform(*link()->transport(), info_, call); });
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the job keeps the error.
  }
  // A storage that borrows a range of another is reused by its lender as soon as no tensor refers
  // to it. The allocator's record of streams cannot delay that, so it is held until the wait.
  std::vector<at::Tensor> borrowers{operation.input, operation.output};
  std::erase_if(borrowers, [](const at::Tensor& tensor) {
    return !tensor.defined() || !is_part(tensor.storage());
  });
  completion->on_wait([job = context_.job, device = link()->device(),
                       end = record_event(*link()->stream()),
                       borrowers = std::move(borrowers)]() mutable {
    job->status().check();
    wait_event(current_stream(device), *end, Safeguard::Result);
    borrowers.clear();
  });
  return completion;
}

CompletionPtr DeviceRouter::start_through_host(CallSequencer& sequencer, const Operation& operation,
                                               const CollectiveCall& call) {
  const auto staged = std::make_shared<StagedOperation>(operation);
  CompletionPtr completion = sequencer.start(call, [this, staged, call, stream = link()->stream()] {
    staged->await().perform(host_, info_, call);
    if (stream) {
      const c10::StreamGuard guard(*stream);
      staged->deliver();
    }
  });
  completion->on_wait([staged] { staged->deliver(); });
  return completion;
}

}  // namespace isograd
