// The simulated device's operators: the CPU's, queued on the current stream. LibTorch's own CPU
// fallback would wait for the stream, and hide every race.

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/NativeFunctions.h>
#include <torch/library.h>

#include <atomic>

#include "device/simulated/device.h"
#include "device/simulated/scheduler.h"

namespace isograd::testing::simulated {
namespace {

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

std::atomic<int> copies{0};
std::atomic<int> launched{0};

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
  ++launched;
  if (!from.is_cpu() && !to.is_cpu()) {
    ++copies;
  } else if (!non_blocking) {
    host_wait(end_of(current_stream()));
  }
  return to;
}

/// Runs `each` for the tensors' indices. As on CUDA, that is one kernel only if the tensors of each
/// list have one dtype, and those with one index have the same strides.
template <typename Each>
void for_all(at::TensorList first, at::TensorList second, bool dtypes_fit, Each each) {
  bool is_one_kernel = dtypes_fit;
  for (std::size_t index = 0; index < first.size(); ++index) {
    is_one_kernel = is_one_kernel && first[index].is_non_overlapping_and_dense() &&
                    first[index].strides() == second[index].strides() &&
                    first[index].dtype() == first[0].dtype() &&
                    second[index].dtype() == second[0].dtype();
  }
  const int kernels_before = launched;
  const int copies_before = copies;
  for (std::size_t index = 0; index < first.size(); ++index) {
    each(index);
  }
  if (is_one_kernel) {
    launched = kernels_before + 1;
    copies = std::min<int>(copies, copies_before + 1);
  }
}

void foreach_copy(at::TensorList to, at::TensorList from, bool /*non_blocking*/) {
  for_all(to, from, true, [&](std::size_t index) { to[index].copy_(from[index]); });
}

void foreach_add(at::TensorList to, at::TensorList from, const at::Scalar& alpha) {
  for_all(to, from, to[0].dtype() == from[0].dtype(),
          [&](std::size_t index) { to[index].add_(from[index], alpha); });
}

void foreach_mul(at::TensorList tensors, const at::Tensor& factor) {
  for_all(tensors, tensors, tensors[0].dtype() == factor.dtype(),
          [&](std::size_t index) { tensors[index].mul_(factor); });
}

std::vector<at::Tensor> foreach_div(at::TensorList tensors, const at::Scalar& divisor) {
  std::vector<at::Tensor> results;
  for_all(tensors, tensors, true,
          [&](std::size_t index) { results.push_back(tensors[index].div(divisor)); });
  return results;
}

std::vector<at::Tensor> foreach_norm(at::TensorList tensors, const at::Scalar& order,
                                     std::optional<at::ScalarType> dtype) {
  std::vector<at::Tensor> results;
  for_all(tensors, tensors, true, [&](std::size_t index) {
    results.push_back(at::linalg_vector_norm(tensors[index], order, std::nullopt, false, dtype));
  });
  return results;
}

at::Tensor where(const at::Tensor& condition, const at::Tensor& one, const at::Tensor& other) {
  at::Tensor result =
      at::empty(at::infer_size(condition.sizes(), at::infer_size(one.sizes(), other.sizes())),
                condition.options().dtype(at::result_type(one, other)));
  return at::where_out(result, condition, one, other);
}

at::Scalar local_scalar_dense(const at::Tensor& tensor) {
  return tensor.cpu().item();
}

/// Lets `Module::to` move parameters here.
bool has_compatible_shallow_copy_type(const at::Tensor& /*tensor*/, const at::Tensor& /*other*/) {
  return true;
}

bool equal(const at::Tensor& one, const at::Tensor& other) {
  return one.cpu().equal(other.cpu());
}

at::Tensor count_nonzero(const at::Tensor& tensor, at::IntArrayRef dimensions) {
  return tensor.ne(0).sum(dimensions);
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
  ++launched;
  enqueue(current_stream(), [op, arguments] {
    // LibTorch 2.9 drops the arguments before it copies several results that refer to them.
    torch::jit::Stack copies_of_arguments = arguments;
    op.callBoxed(&copies_of_arguments);
  });
}

/// For an operator that has no such form, and whose one result has sizes that do not depend on the
/// values. A run on zeros gives those sizes.
void run_and_copy(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  torch::jit::Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  torch::jit::Stack zeros = arguments;
  for (std::size_t index = 0; index < arguments.size(); ++index) {
    if (arguments[index].isTensor()) {
      arguments[index] = unowned(arguments[index].toTensor());
      zeros[index] = at::zeros_like(arguments[index].toTensor());
    }
  }
  op.callBoxed(&zeros);
  const at::Tensor result = at::empty_like(zeros.front().toTensor(), at::device(kDevice));
  stack->emplace_back(result);
  ++launched;
  enqueue(current_stream(), [op, arguments, result = unowned(result)]() mutable {
    op.callBoxed(&arguments);
    result.copy_(arguments.front().toTensor());
  });
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  for (const char* name :
       {"embedding_dense_backward", "index_select", "logical_not", "logsumexp"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_and_copy>());
  }
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);
  library.impl("_foreach_copy_", foreach_copy);
  library.impl("_foreach_add_.List", foreach_add);
  library.impl("_foreach_mul_.Tensor", foreach_mul);
  library.impl("_foreach_div.Scalar", foreach_div);
  library.impl("_foreach_norm.Scalar", foreach_norm);
  library.impl("where.self", where);
  library.impl("_local_scalar_dense", local_scalar_dense);
  library.impl("_has_compatible_shallow_copy_type", has_compatible_shallow_copy_type);
  library.impl("equal", equal);
  library.impl("count_nonzero.dim_IntList", count_nonzero);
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

int kernels() {
  return launched;
}

int copy_kernels() {
  return copies;
}

}  // namespace isograd::testing::simulated
