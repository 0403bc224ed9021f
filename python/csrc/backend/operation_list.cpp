#include "backend/operation_list.h"

#include <ATen/ops/empty.h>
#include <isograd/error.h>

#include <algorithm>

#include "base/text.h"
#include "device/tensors.h"

namespace isograd::python {
namespace {

std::string describe(const at::Tensor& tensor) {
  return describe_elements(tensor.numel(), tensor.scalar_type());
}

bool have_one_size(at::TensorList parts) {
  return std::ranges::all_of(parts,
                             [&](const auto& part) { return part.numel() == parts[0].numel(); });
}

bool have_one_dtype(at::TensorList parts) {
  return std::ranges::all_of(parts,
                             [&](const auto& part) { return part.dtype() == parts[0].dtype(); });
}

std::vector<std::int64_t> sizes_of(at::TensorList parts) {
  std::vector<std::int64_t> sizes;
  for (const at::Tensor& part : parts) {
    sizes.push_back(part.numel());
  }
  return sizes;
}

/// The part of `flat` at `offset` in the shape of `part`. Advances `offset`.
at::Tensor next_slice(const at::Tensor& flat, const at::Tensor& part, std::int64_t& offset) {
  const std::int64_t start = std::exchange(offset, offset + part.numel());
  return flat.narrow(0, start, part.numel()).view(part.sizes());
}

}  // namespace

void check_on_cpu(const char* call, c10::Device device) {
  if (!device.is_cpu()) {
    throw UsageError(text("The isograd backend takes CPU tensors, but ", call, " got one on ",
                          device, ". isograd.init() gives CUDA tensors a backend of their own."));
  }
}

void OperationList::add(Operation operation) {
  check_on_cpu(call_, operation.device());
  operation.output = alias_of(operation.output);
  operation.input = alias_of(operation.input);
  operations_.push_back(std::move(operation));
}

void OperationList::all_reduce(at::TensorList tensors, ReduceOp op) {
  if (tensors.size() > 1 && have_one_dtype(tensors)) {
    add(Operation::all_reduce(unpacked(packed(tensors), tensors), op));
    return;
  }
  for (const at::Tensor& tensor : tensors) {
    add(Operation::all_reduce(tensor, op));
  }
}

void OperationList::all_gather(at::TensorList outputs, const at::Tensor& input) {
  check_one_per_rank(outputs);
  check_like(outputs[info_->rank], input);
  if (have_one_size(outputs)) {
    add(Operation::all_gather(*info_, unpacked(flat_like(outputs), outputs), input));
    return;
  }
  for (int rank = 0; rank < info_->size(); ++rank) {
    const at::Tensor part =
        rank == info_->rank ? unpacked(packed(input), outputs[rank]) : outputs[rank];
    add(Operation::broadcast(*info_, part, rank));
  }
}

void OperationList::reduce_scatter(const at::Tensor& output, at::TensorList inputs, ReduceOp op) {
  check_one_per_rank(inputs);
  check_like(inputs[info_->rank], output);
  if (have_one_size(inputs)) {
    add(Operation::reduce_scatter(*info_, output, packed(inputs), op));
    return;
  }
  for (int rank = 0; rank < info_->size(); ++rank) {
    const at::Tensor part =
        rank == info_->rank ? unpacked(packed(inputs[rank]), output) : inputs[rank];
    add(Operation::reduce(*info_, part, rank, op));
  }
}

void OperationList::all_to_all(at::TensorList outputs, at::TensorList inputs) {
  check_one_per_rank(outputs);
  check_one_per_rank(inputs);
  add(Operation::all_to_all(*info_, unpacked(flat_like(outputs), outputs), packed(inputs),
                            sizes_of(outputs), sizes_of(inputs)));
}

void OperationList::gather(at::TensorList outputs, const at::Tensor& input, int root) {
  at::Tensor whole;
  if (info_->rank == root) {
    check_one_per_rank(outputs);
    for (const at::Tensor& output : outputs) {
      check_like(output, input);
    }
    whole = unpacked(flat_like(outputs), outputs);
  }
  add(Operation::gather(*info_, whole, input, root));
}

void OperationList::scatter(const at::Tensor& output, at::TensorList inputs, int root) {
  at::Tensor whole;
  if (info_->rank == root) {
    check_one_per_rank(inputs);
    for (const at::Tensor& input : inputs) {
      check_like(input, output);
    }
    whole = packed(inputs);
  }
  add(Operation::scatter(*info_, output, whole, root));
}

void OperationList::perform(const CallScope& scope) const {
  // An alias that was made in inference mode cannot be written on another thread. A new one can.
  for (const Copy& copy : before_) {
    alias_of(copy.to).copy_(copy.from);
  }
  for (const Operation& operation : operations_) {
    scope.perform(operation);
  }
  for (const Copy& copy : after_) {
    alias_of(copy.to).copy_(copy.from);
  }
}

at::Tensor OperationList::packed(at::TensorList parts) {
  at::Tensor flat = flat_like(parts);
  std::int64_t offset = 0;
  for (const at::Tensor& part : parts) {
    check_readable(call_, part);
    before_.push_back({next_slice(flat, part, offset), alias_of(part)});
  }
  return flat;
}

at::Tensor OperationList::unpacked(at::Tensor flat, at::TensorList parts) {
  std::int64_t offset = 0;
  for (const at::Tensor& part : parts) {
    check_writable(call_, part);
    check_on_cpu(call_, part.device());
    after_.push_back({alias_of(part), next_slice(flat, part, offset)});
  }
  return flat;
}

at::Tensor OperationList::flat_like(at::TensorList parts) const {
  std::int64_t count = 0;
  for (const at::Tensor& part : parts) {
    check_on_cpu(call_, part.device());
    if (part.dtype() != parts[0].dtype()) {
      throw UsageError(text(call_, " needs a list of one dtype, but got ",
                            name_of(parts[0].scalar_type()), " and ", name_of(part.scalar_type()),
                            "."));
    }
    count += part.numel();
  }
  return at::empty({count}, parts[0].scalar_type());
}

void OperationList::check_one_per_rank(at::TensorList parts) const {
  if (std::ssize(parts) != info_->size()) {
    throw UsageError(text(call_, " needs a list with one tensor for each of ", info_->size(),
                          " ranks, but got ", parts.size(), "."));
  }
}

void OperationList::check_like(const at::Tensor& part, const at::Tensor& own) const {
  if (part.numel() != own.numel() || part.dtype() != own.dtype()) {
    throw UsageError(text(call_, " got a tensor of ", describe(own), ", but its list holds ",
                          describe(part), " for it."));
  }
}

}  // namespace isograd::python
