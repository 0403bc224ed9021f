#include "comm/operation.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <isograd/error.h>

#include <numeric>

#include "base/text.h"
#include "comm/transport.h"
#include "compat/tensor.h"
#include "device/streams.h"
#include "device/tensors.h"
#include "trace/meter.h"

namespace isograd {
namespace {

Operation operation_on(CollectiveKind kind, const at::Tensor& tensor) {
  return {.signature = {.kind = kind,
                        .dtype = tensor.scalar_type(),
                        .device = tensor.device().type(),
                        .count = tensor.numel()}};
}

/// As in NCCL, an average of integers is their sum, divided and rounded toward zero. The transports
/// only add. The division is done in int64, which cannot hold every uint64.
bool is_integer_average(at::ScalarType dtype, ReduceOp op) {
  return op == ReduceOp::Average && c10::isIntegralType(dtype, /*includeBool=*/false) &&
         dtype != at::kUInt64;
}

void set_reduction(Operation& operation, ReduceOp op) {
  const at::ScalarType dtype = operation.signature.dtype;
  if (!can_reduce(dtype, op) && !is_integer_average(dtype, op)) {
    throw UsageError(text(name_of(operation.signature.kind), " cannot take the ", name_of(op),
                          " of ", name_of(dtype),
                          " values. Convert the tensor, or choose another operation."));
  }
  operation.signature.op = op;
}

void set_root(Operation& operation, const GroupInfo& info, int root) {
  check_rank(name_of(operation.signature.kind), info, root);
  operation.signature.root = root;
}

void check_one_device(CollectiveKind kind, const at::Tensor& first, const at::Tensor& second) {
  if (first.device() != second.device()) {
    throw UsageError(text(name_of(kind), " got one tensor on ", first.device(), " and one on ",
                          second.device(), "."));
  }
}

/// Checks that `whole` holds one `part` per rank.
void check_parts(CollectiveKind kind, const GroupInfo& info, const at::Tensor& whole,
                 const at::Tensor& part) {
  check_one_device(kind, whole, part);
  if (whole.scalar_type() != part.scalar_type() || whole.numel() != part.numel() * info.size()) {
    throw UsageError(
        text(name_of(kind), " of ", describe_elements(part.numel(), part.scalar_type()),
             " per rank on ", info.size(), " ranks needs a tensor of ",
             describe_elements(part.numel() * info.size(), part.scalar_type()), ", but got ",
             describe_elements(whole.numel(), whole.scalar_type()), "."));
  }
}

/// `count` for `rank`, and nothing for the others.
std::vector<std::int64_t> only_for(const GroupInfo& info, int rank, std::int64_t count) {
  std::vector<std::int64_t> counts(info.size());
  counts[rank] = count;
  return counts;
}

std::vector<std::int64_t> counts_of(const GroupInfo& info, const at::Tensor& tensor,
                                    at::IntArrayRef splits) {
  const std::int64_t rows = tensor.dim() == 0 ? 1 : tensor.size(0);
  if (splits.empty()) {
    if (rows % info.size() != 0) {
      throw UsageError(text("all_to_all cannot split ", rows, " rows evenly among ", info.size(),
                            " ranks. Give the splits."));
    }
    std::vector<std::int64_t> even(info.size(), tensor.numel() / info.size());
    return even;
  }
  if (std::ssize(splits) != info.size() || std::ranges::min(splits) < 0 ||
      std::reduce(splits.begin(), splits.end()) != rows) {
    throw UsageError(text("all_to_all got the splits ", splits, ", but needs ", info.size(),
                          " lengths that add up to ", rows, " rows."));
  }
  std::vector<std::int64_t> counts = splits.vec();
  for (std::int64_t& count : counts) {
    count *= rows == 0 ? 0 : tensor.numel() / rows;
  }
  return counts;
}

/// Whether two contiguous tensors share any byte.
bool overlap(const at::Tensor& first, const at::Tensor& second) {
  const auto a = reinterpret_cast<std::uintptr_t>(first.const_data_ptr());
  const auto b = reinterpret_cast<std::uintptr_t>(second.const_data_ptr());
  return a < b + second.nbytes() && b < a + first.nbytes();
}

}  // namespace

void check_readable(const char* call, const at::Tensor& tensor) {
  if (!tensor.defined()) {
    throw UsageError(text(call, " got an undefined tensor."));
  }
  const bool lazy = is_lazy(tensor.device());
  const bool in_memory = (tensor.is_cpu() || has_streams(tensor.device())) && tensor.has_storage();
  if (!(in_memory || lazy) || tensor.layout() != at::kStrided || tensor.is_quantized() ||
      tensor.is_nested()) {
    throw UsageError(text(call, " takes dense tensors with values, but got a ", tensor.toString(),
                          " on ", tensor.device(), "."));
  }
  if (!lazy && tensor.numel() > 0 && tensor.storage().data() == nullptr) {
    throw UsageError(text(call, is_python_subclass(tensor)
                                    ? " got a tensor subclass that only wraps other tensors, as a "
                                      "DTensor or a quantised weight does. Use a plain tensor."
                                    : " got a tensor that has no memory."));
  }
}

void check_writable(const char* call, const at::Tensor& tensor) {
  check_readable(call, tensor);
  if (!tensor.is_contiguous() && at::has_internal_overlap(tensor) == at::MemOverlap::Yes) {
    throw UsageError(text(call,
                          " cannot write to a tensor whose elements share memory, such as an "
                          "expanded one. Clone it first."));
  }
}

void check_rank(const char* call, const GroupInfo& info, int rank) {
  if (rank < 0 || rank >= info.size()) {
    throw UsageError(
        text(call, " got rank ", rank, ", but the group has ranks 0 to ", info.size() - 1, "."));
  }
}

Operation Operation::barrier(CollectiveKind kind) {
  return {.signature = {.kind = kind}};
}

Operation Operation::all_reduce(const at::Tensor& tensor, ReduceOp op) {
  check_writable("all_reduce", tensor);
  Operation operation = operation_on(CollectiveKind::AllReduce, tensor);
  set_reduction(operation, op);
  operation.output = tensor;
  return operation;
}

Operation Operation::reduce(const GroupInfo& info, const at::Tensor& tensor, int root,
                            ReduceOp op) {
  (info.rank == root ? check_writable : check_readable)("reduce", tensor);
  Operation operation = operation_on(CollectiveKind::Reduce, tensor);
  set_reduction(operation, op);
  set_root(operation, info, root);
  operation.output = info.rank == root ? tensor : at::Tensor();
  operation.input = tensor;
  operation.input_counts = only_for(info, root, tensor.numel());
  return operation;
}

Operation Operation::broadcast(const GroupInfo& info, const at::Tensor& tensor, int root) {
  (info.rank == root ? check_readable : check_writable)("broadcast", tensor);
  Operation operation = operation_on(CollectiveKind::Broadcast, tensor);
  set_root(operation, info, root);
  (info.rank == root ? operation.input : operation.output) = tensor;
  return operation;
}

Operation Operation::all_gather(const GroupInfo& info, const at::Tensor& output,
                                const at::Tensor& input) {
  check_writable("all_gather", output);
  check_readable("all_gather", input);
  check_parts(CollectiveKind::AllGather, info, output, input);
  Operation operation = operation_on(CollectiveKind::AllGather, input);
  operation.output = output;
  operation.input = input;
  return operation;
}

Operation Operation::gather(const GroupInfo& info, const at::Tensor& output,
                            const at::Tensor& input, int root) {
  check_readable("gather", input);
  Operation operation = operation_on(CollectiveKind::Gather, input);
  set_root(operation, info, root);
  if (info.rank == root) {
    check_writable("gather", output);
    check_parts(CollectiveKind::Gather, info, output, input);
    operation.output = output;
  }
  operation.input = input;
  operation.output_counts.assign(info.size(), info.rank == root ? input.numel() : 0);
  operation.input_counts = only_for(info, root, input.numel());
  return operation;
}

Operation Operation::scatter(const GroupInfo& info, const at::Tensor& output,
                             const at::Tensor& input, int root) {
  check_writable("scatter", output);
  Operation operation = operation_on(CollectiveKind::Scatter, output);
  set_root(operation, info, root);
  if (info.rank == root) {
    check_readable("scatter", input);
    check_parts(CollectiveKind::Scatter, info, input, output);
    operation.input = input;
  }
  operation.output = output;
  operation.output_counts = only_for(info, root, output.numel());
  operation.input_counts.assign(info.size(), info.rank == root ? output.numel() : 0);
  return operation;
}

Operation Operation::reduce_scatter(const GroupInfo& info, const at::Tensor& output,
                                    const at::Tensor& input, ReduceOp op) {
  check_writable("reduce_scatter", output);
  check_readable("reduce_scatter", input);
  check_parts(CollectiveKind::ReduceScatter, info, input, output);
  Operation operation = operation_on(CollectiveKind::ReduceScatter, input);
  set_reduction(operation, op);
  operation.output = output;
  operation.input = input;
  operation.input_counts.assign(info.size(), output.numel());
  return operation;
}

Operation Operation::all_to_all(const GroupInfo& info, const at::Tensor& output,
                                const at::Tensor& input, at::IntArrayRef output_splits,
                                at::IntArrayRef input_splits) {
  check_writable("all_to_all", output);
  check_readable("all_to_all", input);
  check_one_device(CollectiveKind::AllToAll, output, input);
  if (output.scalar_type() != input.scalar_type()) {
    throw UsageError(text("all_to_all got an input of ", name_of(input.scalar_type()),
                          " and an output of ", name_of(output.scalar_type()), "."));
  }
  return {.signature = {.kind = CollectiveKind::AllToAll,
                        .dtype = input.scalar_type(),
                        .device = input.device().type()},
          .output = output,
          .input = input,
          .output_counts = counts_of(info, output, output_splits),
          .input_counts = counts_of(info, input, input_splits)};
}

c10::Device Operation::device() const {
  const at::Tensor& tensor = output.defined() ? output : input;
  return tensor.defined() ? tensor.device() : c10::kCPU;
}

void Operation::compare(Transport& host, const GroupInfo& info, const CollectiveCall& call) const {
  host.barrier(call);
  if (signature.kind != CollectiveKind::AllToAll) {
    return;
  }
  const std::vector<std::int64_t> ones(info.size(), 1);
  const at::Tensor sent = at::empty({info.size()}, at::kLong);
  CollectiveCall exchange = call;
  exchange.signature.dtype = at::kLong;
  host.all_to_all(exchange, sent, at::tensor(input_counts), ones, ones);
  for (int rank = 0; rank < info.size(); ++rank) {
    check_count(info, call, rank, sent.data_ptr<std::int64_t>()[rank], output_counts[rank]);
  }
}

void Operation::perform(Transport& transport, const GroupInfo& info,
                        const CollectiveCall& call) const {
  if (signature.dtype == at::ScalarType::Undefined) {
    transport.barrier(call);
    return;
  }
  const bool divides_here = is_integer_average(signature.dtype, signature.op);
  const Reduction reduction{divides_here ? ReduceOp::Sum : signature.op,
                            divisor.value_or(info.size())};
  const auto nothing = [&] { return at::empty({0}, at::device(device()).dtype(signature.dtype)); };
  const at::Tensor out = output.defined() ? contiguous(output) : nothing();
  at::Tensor in;
  if (signature.kind != CollectiveKind::AllReduce) {
    in = input.defined() ? contiguous(input) : nothing();
    if (overlap(in, out)) {
      in = contiguous_copy(in);
    }
  }
  if (info.size() > 1) {
    trace::count_sent(static_cast<std::int64_t>((in.defined() ? in : out).nbytes()));
  }
  switch (signature.kind) {
    case CollectiveKind::AllReduce:
      transport.all_reduce(call, out, reduction);
      break;
    case CollectiveKind::Broadcast:
      transport.broadcast(call, input.defined() ? in : out);
      break;
    case CollectiveKind::AllGather:
      transport.all_gather(call, out, in);
      break;
    case CollectiveKind::Reduce:
    case CollectiveKind::ReduceScatter:
      transport.reduce_scatter(call, out, in, input_counts, reduction);
      break;
    default:
      transport.all_to_all(call, out, in, output_counts, input_counts);
  }
  if (divides_here) {
    alias_of(out).copy_(alias_of(out).to(at::kLong).div(info.size(), "trunc"));
  }
  if (output.defined() && !out.is_same(output)) {
    alias_of(output).copy_(out);
  }
}

}  // namespace isograd
