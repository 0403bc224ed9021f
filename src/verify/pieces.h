#pragma once

// Puts together what the ranks have of one gradient or weight, whatever its layout. Tensors are
// flat, as `values_of` gives them.

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

#include "comm/communicator.h"

namespace isograd::verification {

/// Some elements of a gradient or a weight, which one rank has. Other ranks may have copies of
/// them.
struct Piece {
  at::Tensor values;
  /// The index of each value in the whole tensor. Undefined if the piece is the whole tensor.
  at::Tensor elements;
  /// The dtype in which the rank keeps the values.
  at::ScalarType dtype = at::kFloat;
};

/// A whole gradient or weight, as one rank is judged on it.
struct View {
  at::Tensor values;
  /// If defined, only these elements come from the distributed step, and the others are right.
  at::Tensor elements;

  /// Those elements of `whole` that come from the distributed step in `values`.
  [[nodiscard]] at::Tensor judged(const at::Tensor& whole) const;
};

/// All ranks' pieces of one tensor.
class Assembly {
 public:
  /// Collective. `expected` stands in for the elements that no rank has.
  Assembly(Communicator& comm, std::span<const Piece> own, at::Tensor expected);

  /// Where the copies of an element differ, this has the largest.
  [[nodiscard]] const at::Tensor& whole() const { return whole_; }
  /// Whether some rank has each element.
  [[nodiscard]] bool is_complete() const { return is_complete_; }
  /// Whether all copies of each element are equal.
  [[nodiscard]] bool copies_agree() const { return copies_agree_; }
  /// If the copies agree, this is the whole tensor. Otherwise there is no telling which of the
  /// other pieces belong with this one, and it stands alone.
  [[nodiscard]] View view_of(const Piece& own) const;

 private:
  at::Tensor expected_;
  at::Tensor whole_;
  bool is_complete_;
  bool copies_agree_;
};

/// Collective. The sum of all ranks' pieces, in a tensor like `whole`.
at::Tensor sum_of_pieces(Communicator& comm, std::span<const Piece> own, const at::Tensor& whole);

}  // namespace isograd::verification
