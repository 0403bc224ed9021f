#include "backend/sparse_sum.h"

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <isograd/error.h>

#include "base/text.h"
#include "comm/kernels.h"
#include "comm/sparse.h"
#include "device/tensors.h"

namespace isograd::python {

c10::intrusive_ptr<BackendWork> start_sparse_sum(Communicator& comm, const at::Tensor& tensor,
                                                 ReduceOp op) {
  if (!tensor.is_sparse() || !tensor.is_cpu()) {
    throw UsageError(text("A sparse all_reduce takes COO tensors on the CPU, but got a ",
                          tensor.toString(), "."));
  }
  if ((op != ReduceOp::Sum && op != ReduceOp::Average) || !can_reduce(tensor.scalar_type(), op)) {
    throw UsageError(text("all_reduce cannot take the ", name_of(op), " of sparse ",
                          name_of(tensor.scalar_type()), " values. Use a dense tensor."));
  }
  const double divisor = op == ReduceOp::Average ? comm.info().size() : 1;
  // The communicator's thread needs a tensor that Python has not seen, and is never in inference
  // mode.
  const c10::InferenceMode ordinary(false);
  const auto sum = std::make_shared<at::Tensor>(at::_sparse_coo_tensor_unsafe(
      alias_of(tensor._indices()), alias_of(tensor._values()), tensor.sizes(), tensor.options()));
  auto work = c10::make_intrusive<BackendWork>(
      c10d::OpType::_ALLREDUCE_SPARSE, std::vector{tensor},
      comm.start("sparse all_reduce", [sum, divisor](const CallScope& scope) {
        *sum = all_reduce_sparse(scope, *sum, divisor);
      }));
  work->end_with([tensor, sum] {
    const c10::InferenceMode inference(tensor.is_inference());
    const c10::NoGradGuard no_grad;
    tensor.copy_(*sum);
  });
  return work;
}

}  // namespace isograd::python
