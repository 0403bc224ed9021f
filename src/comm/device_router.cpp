#include "comm/device_router.h"

#include <ATen/ops/tensor.h>
#include <c10/core/StreamGuard.h>
#include <isograd/error.h>

#include <vector>

#include "base/text.h"
#include "comm/c10d/device_group.h"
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
  owned_link_ = std::make_unique<DeviceLink>(context_, info_, operation.device());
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

std::pair<std::int64_t, std::int64_t> DeviceRouter::compare_launches(const CollectiveCall& call,
                                                                     std::int64_t launches) const {
  const at::Tensor both = at::tensor({-launches, launches});
  const Operation maximum = Operation::all_reduce(both, ReduceOp::Max);
  maximum.perform(host_, info_, {maximum.signature, call.number, call.purpose});
  return {-both.const_data_ptr<std::int64_t>()[0], both.const_data_ptr<std::int64_t>()[1]};
}

void DeviceRouter::check_launch_order(const CollectiveCall& call, std::int64_t launches) const {
  if (const auto [least, most] = compare_launches(call, launches); least != most) {
    info_.job->fail(
        Fault::Mismatch,
        text(
            "The order of the collectives on ", link()->device().type(), " differs between ",
            rank_list(info_.members), ": ", call.name(), " follows ", least, " others on one, and ",
            most, " on another. ", link()->group()->name(),
            " needs one order on all ranks, also among the calls of different groups and models."));
  }
}

void DeviceRouter::perform_for_device(const Operation& operation, const CollectiveCall& call) {
  make_link(operation, call);
  if (Transport* transport = checked_link(operation).transport_for(operation.signature)) {
    operation.compare(host_, info_, call);
    DeviceGroup& group = *link()->group();
    if (const auto [least, most] = compare_launches(call, group.collectives()); least != most) {
      group.catch_up(most);
      check_launch_order(call, group.collectives());
    }
    group.count_collective();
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
  const bool is_launch = connected.transport_for(operation.signature) != nullptr;
  c10::OptionalStreamGuard guard;
  if (const auto stream = connected.stream()) {
    wait_stream(*stream, current_stream(connected.device()), Safeguard::Input);
    if (!is_launch || !operation.caller_keeps_memory) {
      record_stream(operation.input, *stream);
      record_stream(operation.output, *stream);
    }
    guard.reset_stream(*stream);
  }
  const CollectiveCall call = sequencer.next(purpose, operation.signature);
  return is_launch ? launch_on_device(sequencer, operation, call)
                   : start_through_host(sequencer, operation, call);
}

CompletionPtr DeviceRouter::launch_on_device(CallSequencer& sequencer, const Operation& operation,
                                             const CollectiveCall& call) {
  // The comparison is queued first, because the launch may block if the ranks' calls differ.
  const Operation without_tensors{.signature = operation.signature,
                                  .output_counts = operation.output_counts,
                                  .input_counts = operation.input_counts};
  DeviceGroup& group = *link()->group();
  CompletionPtr completion =
      sequencer.start(call, [this, without_tensors, call, launches = group.collectives()] {
        without_tensors.compare(host_, info_, call);
        check_launch_order(call, launches);
      });
  group.count_collective();
  try {
    sequencer.execute(
        [&] { operation.perform(*link()->transport_for(operation.signature), info_, call); });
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
  completion->mark_launched();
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
