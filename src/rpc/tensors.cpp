#include "rpc/tensors.h"

#include <ATen/DeviceAccelerator.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/_validate_sparse_coo_tensor_args.h>
#include <c10/core/GradMode.h>

#include "base/text.h"
#include "comm/operation.h"
#include "compat/tensor.h"
#include "compat/tensor_bytes.h"

namespace isograd::rpc {
namespace {

constexpr std::uint8_t kRequiresGradient = 1;
constexpr std::uint8_t kSparse = 2;
constexpr std::uint8_t kCoalesced = 4;

struct TensorDescription {
  std::uint8_t flags = 0;
  std::int8_t device_type = 0;
  std::int8_t device_index = 0;
};

at::Device mapped(at::Device device, const DeviceMap& devices) {
  const auto found = devices.find(device);
  return found == devices.end() ? device : found->second;
}

void put_numbers(std::string& bytes, at::IntArrayRef numbers) {
  put<std::uint64_t>(bytes, numbers.size());
  for (const std::int64_t number : numbers) {
    put(bytes, number);
  }
}

at::DimVector take_numbers(ByteReader& reader) {
  at::DimVector numbers;
  for (auto left = reader.take<std::uint64_t>(); left > 0; --left) {
    numbers.push_back(reader.take<std::int64_t>());
    if (numbers.back() < 0) {
      refuse_malformed("a size or a stride is negative");
    }
  }
  return numbers;
}

void put_dense(std::string& bytes, std::vector<at::Tensor>& blobs, const at::Tensor& tensor) {
  check_readable("A remote call", tensor);
  at::Tensor host = tensor.cpu();
  if (host.is_conj() || host.is_neg()) {
    host = host.resolve_conj().resolve_neg();
  }
  if (!host.is_non_overlapping_and_dense()) {
    host = host.contiguous();
  }
  put(bytes, static_cast<std::uint8_t>(host.scalar_type()));
  put_numbers(bytes, host.sizes());
  put_numbers(bytes, host.strides());
  blobs.push_back(std::move(host));
}

at::Tensor take_dense(ByteReader& reader, std::span<Blob>& blobs) {
  const auto code = reader.take<std::uint8_t>();
  const at::DimVector sizes = take_numbers(reader);
  const at::DimVector strides = take_numbers(reader);
  if (code >= static_cast<std::uint8_t>(at::ScalarType::Undefined) ||
      c10::isQIntType(static_cast<at::ScalarType>(code))) {
    refuse_malformed("a dtype is unknown");
  }
  const auto dtype = static_cast<at::ScalarType>(code);
  const std::size_t item = c10::elementSize(dtype);
  if (blobs.empty() || sizes.size() != strides.size() ||
      bytes_spanned(sizes, strides, item) != blobs.front().size ||
      bytes_if_contiguous(sizes, item) != blobs.front().size) {
    refuse_malformed("a tensor's bytes do not fit its shape");
  }
  c10::Storage storage = adopt_cpu_memory(std::move(blobs.front().data), blobs.front().size);
  blobs = blobs.subspan(1);
  return strided_tensor_on(std::move(storage), at::TensorOptions(dtype), sizes, strides);
}

/// Whether the columns of a sparse tensor's `indices` are in order, with none repeated.
bool are_coalesced(const at::Tensor& indices) {
  const auto index = indices.accessor<const std::int64_t, 2>();
  for (std::int64_t column = 1; column < index.size(1); ++column) {
    std::int64_t row = 0;
    while (row < index.size(0) && index[row][column - 1] == index[row][column]) {
      ++row;
    }
    if (row == index.size(0) || index[row][column - 1] > index[row][column]) {
      return false;
    }
  }
  return true;
}

at::Tensor take_sparse(ByteReader& reader, std::span<Blob>& blobs, bool is_coalesced) {
  const at::DimVector sizes = take_numbers(reader);
  const at::Tensor indices = take_dense(reader, blobs);
  const at::Tensor values = take_dense(reader, blobs);
  if (indices.scalar_type() != at::kLong) {
    refuse_malformed("a sparse tensor's indices are not int64");
  }
  at::_validate_sparse_coo_tensor_args(indices, values, sizes);
  // Sparse kernels rely on the flag, so the sender's word is not enough.
  return at::_sparse_coo_tensor_unsafe(indices, values, sizes, values.options().layout(at::kSparse),
                                       is_coalesced && are_coalesced(indices));
}

at::Tensor moved(const at::Tensor& tensor, const TensorDescription& description,
                 const DeviceMap& devices) {
  if (description.device_type < 0 || description.device_index < -1 ||
      description.device_type >= c10::COMPILE_TIME_MAX_DEVICE_TYPES) {
    refuse_malformed("a device is unknown");
  }
  const auto type = static_cast<c10::DeviceType>(description.device_type);
  const at::Device device =
      mapped(type == at::kCPU ? at::kCPU : at::Device(type, description.device_index), devices);
  if (device.is_cpu()) {
    return tensor;
  }
  if (at::accelerator::getAccelerator() != device.type() ||
      device.index() >= at::accelerator::deviceCount()) {
    throw UsageError(text("A tensor is meant for ", device,
                          ", which the receiver does not have. Set a device map, or send it from "
                          "the CPU."));
  }
  return tensor.to(device);
}

}  // namespace

void put_tensor(std::string& bytes, std::vector<at::Tensor>& blobs, const at::Tensor& tensor,
                const DeviceMap& devices) {
  const c10::NoGradGuard no_grad;
  const at::Device device = mapped(tensor.device(), devices);
  TensorDescription description{
      .flags = tensor.requires_grad() ? kRequiresGradient : std::uint8_t{0},
      .device_type = static_cast<std::int8_t>(device.type()),
      .device_index = static_cast<std::int8_t>(device.index())};
  if (tensor.layout() != at::kSparse) {
    put(bytes, description);
    put_dense(bytes, blobs, tensor);
    return;
  }
  description.flags |= kSparse | (tensor.is_coalesced() ? kCoalesced : 0);
  put(bytes, description);
  put_numbers(bytes, tensor.sizes());
  put_dense(bytes, blobs, tensor._indices());
  put_dense(bytes, blobs, tensor._values());
}

at::Tensor take_tensor(ByteReader& reader, std::span<Blob>& blobs, const DeviceMap& devices) {
  const auto description = reader.take<TensorDescription>();
  at::Tensor tensor = moved((description.flags & kSparse) != 0
                                ? take_sparse(reader, blobs, (description.flags & kCoalesced) != 0)
                                : take_dense(reader, blobs),
                            description, devices);
  if ((description.flags & kRequiresGradient) != 0) {
    tensor.set_requires_grad(true);
  }
  return tensor;
}

}  // namespace isograd::rpc
