#include "comm/sparse.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <c10/util/hash.h>

#include "base/text.h"
#include "job/job.h"

namespace isograd {
namespace {

/// Gathers tensors that differ in their first dimension, padded to `rows`.
at::Tensor gather_padded(const CallScope& scope, const at::Tensor& own, std::int64_t rows,
                         at::IntArrayRef row_sizes, at::ScalarType dtype) {
  std::vector<std::int64_t> sizes{rows};
  sizes.insert(sizes.end(), row_sizes.begin(), row_sizes.end());
  const at::Tensor padded = at::zeros(sizes, dtype);
  if (own.size(0) > 0) {
    padded.narrow(0, 0, own.size(0)).copy_(own);
  }
  sizes.insert(sizes.begin(), scope.info().size());
  at::Tensor all = at::empty(sizes, dtype);
  scope.perform(Operation::all_gather(scope.info(), all, padded));
  return all;
}

}  // namespace

at::Tensor all_reduce_sparse(const CallScope& scope, const at::Tensor& sparse, double divisor) {
  const c10::NoGradGuard no_grad;
  if (!sparse.is_cpu()) {
    // The number of entries decides what is sent, so the host has to wait in any case.
    return all_reduce_sparse(scope, sparse.cpu(), divisor).to(sparse.device());
  }
  const GroupInfo& info = scope.info();
  const at::ScalarType dtype = sparse.scalar_type();
  const at::Tensor own = sparse.detach().coalesce();
  const auto shape = static_cast<std::int64_t>(c10::get_hash(sparse.sizes().vec()));
  const at::Tensor layouts = at::empty({info.size(), 3}, at::kLong);
  scope.perform(Operation::all_gather(
      info, layouts, at::tensor({own._nnz(), own.sparse_dim(), shape}, at::kLong)));

  const auto layout = layouts.accessor<std::int64_t, 2>();
  const auto fullest = layouts.select(1, 0).argmax().item<std::int64_t>();
  const std::int64_t entries = layout[fullest][0];
  const std::int64_t sparse_dim = layout[fullest][1];
  if (shape != layout[fullest][2] || (own._nnz() > 0 && own.sparse_dim() != sparse_dim)) {
    info.job->fail(Fault::Mismatch,
                   text("A sparse all_reduce differs between ranks: rank ", info.members[info.rank],
                        " passed the sizes ", sparse.sizes(), " with ", own.sparse_dim(),
                        " sparse dimensions, and rank ", info.members[fullest], " did not."));
  }
  const at::Tensor indices =
      gather_padded(scope, own._indices().t(), entries, {sparse_dim}, at::kLong);
  const at::Tensor values =
      gather_padded(scope, own._values(), entries, sparse.sizes().slice(sparse_dim), dtype);

  at::Tensor sum;
  for (int rank = 0; rank < info.size(); ++rank) {
    const std::int64_t count = layout[rank][0];
    const at::Tensor term =
        at::_sparse_coo_tensor_unsafe(indices[rank].narrow(0, 0, count).t().contiguous(),
                                      values[rank].narrow(0, 0, count).to(at::toOpMathType(dtype)),
                                      sparse.sizes(),
                                      at::dtype(at::toOpMathType(dtype)).layout(at::kSparse))
            ._coalesced_(true);
    sum = rank == 0 ? term : sum.add(term);
  }
  return (divisor == 1 ? sum : sum.div(divisor)).to(dtype).coalesce();
}

}  // namespace isograd
