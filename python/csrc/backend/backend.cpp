#include "backend/backend.h"

#include <ATen/ops/empty.h>
#include <isograd/error.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <algorithm>

#include "backend/operation_list.h"
#include "backend/sparse_sum.h"
#include "backend/work.h"
#include "base/text.h"
#include "interpreter.h"
#include "job/job.h"

namespace isograd::python {
namespace {

using c10d::OpType;

constexpr int kMonitoredBarrierTag = kTagLimit - 1;

ReduceOp convert(const c10d::ReduceOp& op) {
  switch (op.op_) {
    case c10d::ReduceOp::SUM:
      return ReduceOp::Sum;
    case c10d::ReduceOp::AVG:
      return ReduceOp::Average;
    case c10d::ReduceOp::PRODUCT:
      return ReduceOp::Product;
    case c10d::ReduceOp::MIN:
      return ReduceOp::Min;
    case c10d::ReduceOp::MAX:
      return ReduceOp::Max;
    case c10d::ReduceOp::BAND:
      return ReduceOp::BitAnd;
    case c10d::ReduceOp::BOR:
      return ReduceOp::BitOr;
    case c10d::ReduceOp::BXOR:
      return ReduceOp::BitXor;
    default:
      throw UsageError("The backend has no PREMUL_SUM. Multiply the tensor, and then use SUM.");
  }
}

/// The single element of `list`. torch's interface takes lists because a process could once drive
/// several devices.
template <typename T>
const T& only(const char* call, const std::vector<T>& list) {
  if (list.size() != 1) {
    throw UsageError(text(call, " takes one tensor per process, but got ", list.size(), "."));
  }
  return list.front();
}

/// As `only`, for the list that ranks other than the root leave out.
Backend::Tensors only_on_root(const char* call, const Backend::Lists& lists) {
  return lists.empty() ? Backend::Tensors() : only(call, lists);
}

void check_paired(const char* call, const Backend::Tensors& outputs,
                  const Backend::Tensors& inputs) {
  if (outputs.size() != inputs.size()) {
    throw UsageError(
        text(call, " got ", inputs.size(), " inputs, but ", outputs.size(), " outputs."));
  }
}

const char* call_name(const Operation& operation) {
  return name_of(operation.signature.kind);
}

const char* call_name(const OperationList& list) {
  return list.call();
}

void run_on(Communicator& comm, const Operation& operation) {
  comm.run(operation);
}

void run_on(Communicator& comm, const OperationList& list) {
  comm.run(list.call(), [&](const CallScope& scope) { list.perform(scope); });
}

CompletionPtr start_on(Communicator& comm, Operation operation) {
  return comm.start(std::move(operation));
}

CompletionPtr start_on(Communicator& comm, OperationList list) {
  const char* call = list.call();
  return comm.start(call,
                    [list = std::move(list)](const CallScope& scope) { list.perform(scope); });
}

/// In a call's options, zero is a timeout like any other. Only `Work::wait` reads it as none.
bool is_set(Milliseconds timeout) {
  return timeout >= Milliseconds::zero();
}

/// Applies the timeout that a call may have, and makes the call block unless it is asynchronous.
template <typename CallOptions>
Backend::WorkPtr apply_options(c10::intrusive_ptr<BackendWork> work, const Communicator& comm,
                               const CallOptions& options, ProfilerEvent event) {
  work->profile(std::move(event));
  if (is_set(options.timeout)) {
    work->limit(comm.context().job, Deadline(options.timeout));
  }
  if (!options.asyncOp) {
    work->wait(kNoTimeout);
  }
  return work;
}

}  // namespace

Milliseconds checked_timeout(Milliseconds timeout) {
  if (timeout <= Milliseconds::zero()) {
    throw UsageError(
        text("The group got a timeout of ", timeout.count(), " ms, but it must be positive."));
  }
  return timeout;
}

std::shared_ptr<Communicator> open_among(const Communicator& parent, const std::string& name,
                                         std::vector<int> members,
                                         std::optional<Milliseconds> timeout) {
  const SharedTimeout own(checked_timeout(timeout.value_or(parent.info().timeout.get())));
  return dropped_without_gil(
      Communicator::open(parent.context(), "group " + name, std::move(members), own));
}

Backend::Backend(std::shared_ptr<Communicator> comm)
    : c10d::Backend(comm->info().rank, comm->info().size()), comm_(std::move(comm)) {}

std::shared_ptr<Communicator> Backend::comm() const {
  const std::scoped_lock lock(mutex_);
  if (!comm_) {
    throw UsageError("The process group has been destroyed.");
  }
  return comm_;
}

void Backend::shutdown() {
  std::unique_lock lock(mutex_);
  const auto closing = std::move(comm_);
  // Destroying the communicator waits for pending calls, whose callbacks may need this lock.
  lock.unlock();
}

void Backend::setTimeout(Milliseconds timeout) {
  comm()->info().timeout.set(checked_timeout(timeout));
}

c10::intrusive_ptr<Backend::Options> Backend::getBackendOptions() {
  return c10::make_intrusive<Options>(getBackendName(), comm()->info().timeout.get());
}

c10::intrusive_ptr<c10d::Backend> Backend::split(const c10::intrusive_ptr<c10d::Store>& /*store*/,
                                                 const std::vector<int>& ranks,
                                                 const c10::intrusive_ptr<Options>& options) {
  const auto parent = comm();
  const GroupInfo& info = parent->info();
  if (std::ranges::count(ranks, info.rank) == 0) {
    return nullptr;
  }
  const std::vector<int> members = c10::fmap(ranks, [&](int rank) {
    check_rank("split_group", info, rank);
    return info.members[rank];
  });
  // torch may give all parts of a split one name, and its default must not override
  // ISOGRAD_TIMEOUT.
  return c10::make_intrusive<Backend>(open_among(
      *parent, text(options->group_name, " of rank ", members.front()), members,
      options->timeout == kProcessGroupDefaultTimeout ? std::nullopt
                                                      : std::optional(options->timeout)));
}

template <typename CallOptions, typename Describe>
Backend::WorkPtr Backend::submit(OpType type, at::TensorList inputs, Tensors results,
                                 const CallOptions& options, Describe describe) {
  const auto open = comm();
  auto call = describe(open->info());
  if constexpr (std::is_same_v<decltype(call), Operation>) {
    check_on_cpu(call_name(call), call.device());
  }
  ++calls_;
  ProfilerEvent event = begin_event(call_name(call), inputs);
  if (!options.asyncOp && !is_set(options.timeout)) {
    run_on(*open, call);
    return c10::make_intrusive<BackendWork>(type, std::move(results), nullptr);
  }
  return apply_options(
      c10::make_intrusive<BackendWork>(type, std::move(results), start_on(*open, std::move(call))),
      *open, options, std::move(event));
}

Backend::WorkPtr Backend::barrier(const c10d::BarrierOptions& options) {
  return submit(OpType::BARRIER, {}, {}, options,
                [](const GroupInfo&) { return Operation::barrier(); });
}

void Backend::monitoredBarrier(const c10d::BarrierOptions& options, bool /*wait_all_ranks*/) {
  const auto open = comm();
  const GroupInfo& info = open->info();
  const auto report = [&](Transfer::Direction direction, int peer) {
    return open->start_transfer(direction, at::empty({0}, at::kByte), peer, kMonitoredBarrierTag);
  };
  if (info.rank != 0) {
    report(Transfer::Direction::Send, 0);
  } else {
    const Deadline deadline(is_set(options.timeout) ? options.timeout : info.timeout.get());
    std::vector<int> late;
    for (int rank = 1; rank < info.size(); ++rank) {
      if (!report(Transfer::Direction::Receive, rank)->settle(deadline)) {
        late.push_back(info.members[rank]);
      }
    }
    if (!late.empty()) {
      open->job().fail(Fault::Timeout,
                       text("After ", deadline.seconds(), " s, ", rank_list(late),
                            " had not come to monitored_barrier. Find what holds them up, or "
                            "raise its timeout."));
    }
  }
  open->run(Operation::barrier());
}

Backend::WorkPtr Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  return submit(OpType::BROADCAST, tensors, tensors, options, [&](const GroupInfo& info) {
    return Operation::broadcast(info, only("broadcast", tensors), options.rootRank);
  });
}

Backend::WorkPtr Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  return submit(OpType::REDUCE, tensors, tensors, options, [&](const GroupInfo& info) {
    return Operation::reduce(info, only("reduce", tensors), options.rootRank,
                             convert(options.reduceOp));
  });
}

Backend::WorkPtr Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  const at::Tensor& tensor = only("all_reduce", tensors);
  if (tensor.is_sparse()) {
    return allreduce_sparse(tensors, options);
  }
  return submit(OpType::ALLREDUCE, tensors, tensors, options, [&](const GroupInfo&) {
    return Operation::all_reduce(tensor, convert(options.reduceOp));
  });
}

Backend::WorkPtr Backend::allreduce_sparse(Tensors& tensors,
                                           const c10d::AllreduceOptions& options) {
  const auto open = comm();
  ProfilerEvent event = begin_event("sparse_all_reduce", tensors);
  auto work = start_sparse_sum(*open, only("all_reduce", tensors), convert(options.reduceOp));
  ++calls_;
  return apply_options(std::move(work), *open, options, std::move(event));
}

Backend::WorkPtr Backend::allreduce_coalesced(Tensors& tensors,
                                              const c10d::AllreduceCoalescedOptions& options) {
  return submit(OpType::ALLREDUCE_COALESCED, tensors, tensors, options, [&](const GroupInfo& info) {
    OperationList list("all_reduce_coalesced", info);
    list.all_reduce(tensors, convert(options.reduceOp));
    return list;
  });
}

Backend::WorkPtr Backend::allgather(Lists& outputs, Tensors& inputs,
                                    const c10d::AllgatherOptions& options) {
  const Tensors& parts = only("all_gather", outputs);
  return submit(OpType::ALLGATHER, inputs, parts, options, [&](const GroupInfo& info) {
    OperationList list("all_gather", info);
    list.all_gather(parts, only("all_gather", inputs));
    return list;
  });
}

Backend::WorkPtr Backend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                          const c10d::AllgatherOptions& options) {
  return submit(OpType::_ALLGATHER_BASE, {input}, {output}, options,
                [&](const GroupInfo& info) { return Operation::all_gather(info, output, input); });
}

Backend::WorkPtr Backend::allgather_coalesced(Lists& outputs, Tensors& inputs,
                                              const c10d::AllgatherOptions& options) {
  Tensors results;
  Lists by_input(inputs.size());
  for (const Tensors& of_rank : outputs) {
    check_paired("all_gather_coalesced", of_rank, inputs);
    for (std::size_t index = 0; index < inputs.size(); ++index) {
      by_input[index].push_back(of_rank[index]);
      results.push_back(of_rank[index]);
    }
  }
  return submit(OpType::ALLGATHER_COALESCED, inputs, results, options, [&](const GroupInfo& info) {
    OperationList list("all_gather_coalesced", info);
    for (std::size_t index = 0; index < inputs.size(); ++index) {
      list.all_gather(by_input[index], inputs[index]);
    }
    return list;
  });
}

Backend::WorkPtr Backend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                          const c10d::AllgatherOptions& options) {
  return submit(OpType::COALESCED, inputs, outputs, options, [&](const GroupInfo& info) {
    OperationList list("all_gather_coalesced", info);
    check_paired(list.call(), outputs, inputs);
    for (std::size_t index = 0; index < inputs.size(); ++index) {
      list.add(Operation::all_gather(info, outputs[index], inputs[index]));
    }
    return list;
  });
}

Backend::WorkPtr Backend::gather(Lists& outputs, Tensors& inputs,
                                 const c10d::GatherOptions& options) {
  const Tensors parts = only_on_root("gather", outputs);
  return submit(OpType::GATHER, inputs, parts, options, [&](const GroupInfo& info) {
    OperationList list("gather", info);
    list.gather(parts, only("gather", inputs), options.rootRank);
    return list;
  });
}

Backend::WorkPtr Backend::gather_into_tensor(at::Tensor& output, at::Tensor& input,
                                             const c10d::GatherOptions& options) {
  return submit(OpType::GATHER, {input}, {output}, options, [&](const GroupInfo& info) {
    return Operation::gather(info, output, input, options.rootRank);
  });
}

Backend::WorkPtr Backend::scatter(Tensors& outputs, Lists& inputs,
                                  const c10d::ScatterOptions& options) {
  const Tensors parts = only_on_root("scatter", inputs);
  return submit(OpType::SCATTER, parts, outputs, options, [&](const GroupInfo& info) {
    OperationList list("scatter", info);
    list.scatter(only("scatter", outputs), parts, options.rootRank);
    return list;
  });
}

Backend::WorkPtr Backend::reduce_scatter(Tensors& outputs, Lists& inputs,
                                         const c10d::ReduceScatterOptions& options) {
  const Tensors& parts = only("reduce_scatter", inputs);
  return submit(OpType::REDUCE_SCATTER, parts, outputs, options, [&](const GroupInfo& info) {
    OperationList list("reduce_scatter", info);
    list.reduce_scatter(only(list.call(), outputs), parts, convert(options.reduceOp));
    return list;
  });
}

Backend::WorkPtr Backend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                               const c10d::ReduceScatterOptions& options) {
  return submit(OpType::_REDUCE_SCATTER_BASE, {input}, {output}, options,
                [&](const GroupInfo& info) {
                  return Operation::reduce_scatter(info, output, input, convert(options.reduceOp));
                });
}

Backend::WorkPtr Backend::reduce_scatter_tensor_coalesced(
    Tensors& outputs, Tensors& inputs, const c10d::ReduceScatterOptions& options) {
  return submit(OpType::COALESCED, inputs, outputs, options, [&](const GroupInfo& info) {
    OperationList list("reduce_scatter_coalesced", info);
    check_paired(list.call(), outputs, inputs);
    for (std::size_t index = 0; index < inputs.size(); ++index) {
      list.add(Operation::reduce_scatter(info, outputs[index], inputs[index],
                                         convert(options.reduceOp)));
    }
    return list;
  });
}

Backend::WorkPtr Backend::alltoall(Tensors& outputs, Tensors& inputs,
                                   const c10d::AllToAllOptions& options) {
  return submit(OpType::ALLTOALL, inputs, outputs, options, [&](const GroupInfo& info) {
    OperationList list("all_to_all", info);
    list.all_to_all(outputs, inputs);
    return list;
  });
}

Backend::WorkPtr Backend::alltoall_base(at::Tensor& output, at::Tensor& input,
                                        std::vector<std::int64_t>& output_splits,
                                        std::vector<std::int64_t>& input_splits,
                                        const c10d::AllToAllOptions& options) {
  return submit(OpType::ALLTOALL_BASE, {input}, {output}, options, [&](const GroupInfo& info) {
    return Operation::all_to_all(info, output, input, output_splits, input_splits);
  });
}

Backend::WorkPtr Backend::send(Tensors& tensors, int to, int tag) {
  return transfer(OpType::SEND, tensors, to, tag);
}

Backend::WorkPtr Backend::recv(Tensors& tensors, int from, int tag) {
  // The communicator would read -1 as any rank.
  check_rank("recv", comm()->info(), from);
  return transfer(OpType::RECV, tensors, from, tag);
}

Backend::WorkPtr Backend::recvAnysource(Tensors& tensors, int tag) {
  return transfer(OpType::RECVANYSOURCE, tensors, kAnyRank, tag);
}

Backend::WorkPtr Backend::transfer(OpType type, const Tensors& tensors, int peer, int tag) {
  const bool sending = type == OpType::SEND;
  const char* call = sending ? "send" : "recv";
  if (tag < 0 || tag >= kMonitoredBarrierTag) {
    throw UsageError(text(call, " got the tag ", tag, ", but tags run from 0 to ",
                          kMonitoredBarrierTag - 1, "."));
  }
  check_on_cpu(call, only(call, tensors).device());
  const auto direction = sending ? Transfer::Direction::Send : Transfer::Direction::Receive;
  ProfilerEvent event =
      begin_event(type == OpType::RECVANYSOURCE ? "recvAnySource" : call, tensors);
  auto work = c10::make_intrusive<BackendWork>(
      type, tensors, comm()->start_transfer(direction, only(call, tensors), peer, tag));
  work->profile(std::move(event));
  return work;
}

}  // namespace isograd::python
