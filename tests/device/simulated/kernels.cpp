// The simulated device's operators: the CPU's, queued on the current stream. LibTorch's own CPU
// fallback would wait for the stream, and hide every race.

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/NativeFunctions.h>
#include <torch/library.h>

#include <atomic>

#include "device/simulated/device.h"
#include "device/simulated/scheduler.h"

namespace isograd::testing::simulated {
namespace {

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

std::atomic<int> copies{0};

at::Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> /*layout*/, std::optional<at::Device> /*device*/,
                 std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, c10::GetAllocator(kDevice.type()), kKeys,
                                   c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                         std::optional<at::Device> /*device*/, std::optional<bool> /*pinned*/) {
  return at::detail::empty_strided_generic(sizes, strides, c10::GetAllocator(kDevice.type()), kKeys,
                                           c10::dtype_or_default(dtype));
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  enqueue(current_stream(), [to = unowned(to), from = unowned(from)] { to.copy_(from); });
  if (!from.is_cpu() && !to.is_cpu()) {
    ++copies;
  } else if (!non_blocking) {
    host_wait(end_of(current_stream()));
  }
  return to;
}

void foreach_copy(at::TensorList to, at::TensorList from, bool /*non_blocking*/) {
  for (std::size_t index = 0; index < to.size(); ++index) {
    enqueue(current_stream(),
            [to = unowned(to[index]), from = unowned(from[index])] { to.copy_(from); });
  }
  ++copies;
}

at::Scalar local_scalar_dense(const at::Tensor& tensor) {
  return tensor.cpu().item();
}

/// Lets `Module::to` move parameters here.
bool has_compatible_shallow_copy_type(const at::Tensor& /*tensor*/, const at::Tensor& /*other*/) {
  return true;
}

at::Tensor isnan(const at::Tensor& tensor) {
  return tensor.ne(tensor);
}

/// LibTorch turns most operators into a form that writes to a tensor which it has made.
void fall_back(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  torch::jit::Stack arguments = torch::jit::pop(*stack, schema.arguments().size());
  std::size_t results = 0;
  for (std::size_t index = 0; index < arguments.size(); ++index) {
    c10::IValue& argument = arguments[index];
    if (const auto* alias = schema.arguments()[index].alias_info();
        alias && alias->isWrite() && !schema.returns().empty()) {
      stack->push_back(argument);
      ++results;
    }
    if (argument.isTensor()) {
      argument = unowned(argument.toTensor());
    } else if (argument.isTensorList()) {
      std::vector<at::Tensor> tensors = argument.toTensorVector();
      std::ranges::transform(tensors, tensors.begin(), unowned);
      argument = tensors;
    }
  }
  TORCH_CHECK(results == schema.returns().size(), "The simulated device lacks ", schema.name());
  enqueue(current_stream(), [op, arguments]() mutable { op.callBoxed(&arguments); });
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);
  library.impl("_foreach_copy_", foreach_copy);
  library.impl("_local_scalar_dense", local_scalar_dense);
  library.impl("_has_compatible_shallow_copy_type", has_compatible_shallow_copy_type);
  library.impl("isnan", isnan);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("_reshape_alias", at::native::_reshape_alias);
}

// LibTorch 2.9 has no autograd fallback for this key.
TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  library.impl("_has_compatible_shallow_copy_type", torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&fall_back>());
}

}  // namespace

at::Tensor unowned(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.is_cpu()) {
    return tensor.requires_grad() ? tensor.variable_data() : tensor;
  }
  at::Tensor alias =
      at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.scalar_type());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

int copy_kernels() {
  return copies;
}

}  // namespace isograd::testing::simulated
