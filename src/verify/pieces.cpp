#include "verify/pieces.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/full.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>

#include <limits>

#include "verify/verify.h"

namespace isograd::verification {
namespace {

/// `background`, with the piece's values in their places.
at::Tensor overlaid(const at::Tensor& background, const Piece& piece) {
  const at::Tensor values = piece.values.to(background.scalar_type());
  return piece.elements.defined() ? background.index_copy(0, piece.elements, values) : values;
}

}  // namespace

at::Tensor View::judged(const at::Tensor& whole) const {
  return elements.defined() ? whole.index_select(0, elements) : whole;
}

Assembly::Assembly(Communicator& comm, std::span<const Piece> own, at::Tensor expected)
    : expected_(std::move(expected)) {
  constexpr double kNone = -std::numeric_limits<double>::infinity();
  // The largest copy of each element, and the negative of the smallest.
  const at::Tensor bounds = at::full({2, expected_.numel()}, kNone, expected_.options());
  for (const Piece& piece : own) {
    // Transports differ in what they make of a NaN in a maximum.
    const at::Tensor values = piece.values.masked_fill(piece.values.isnan(), kNone);
    bounds[0].clamp_min_(overlaid(bounds[0], {values, piece.elements}));
    bounds[1].clamp_min_(overlaid(bounds[1], {-values, piece.elements}));
  }
  comm.run(Operation::all_reduce(bounds, ReduceOp::Max), kPurpose);
  const at::Tensor is_missing = (bounds == kNone).all(0);
  whole_ = at::where(is_missing, expected_, bounds[0]);
  is_complete_ = !is_missing.any().item<bool>();
  copies_agree_ = (is_missing | (bounds[0] == -bounds[1])).all().item<bool>();
}

View Assembly::view_of(const Piece& own) const {
  return copies_agree_ ? View{overlaid(whole_, own)} : View{overlaid(expected_, own), own.elements};
}

at::Tensor sum_of_pieces(Communicator& comm, std::span<const Piece> own, const at::Tensor& whole) {
  const at::Tensor sum = at::zeros_like(whole);
  for (const Piece& piece : own) {
    sum.add_(overlaid(at::zeros_like(whole), piece));
  }
  comm.run(Operation::all_reduce(sum, ReduceOp::Sum), kPurpose);
  return sum;
}

}  // namespace isograd::verification
