#pragma once

#include <memory>

namespace isograd {

class Communicator;

/// Collective over a grid of ranks, whose rows are communicators like `inner` and whose columns are
/// like `outer`. Returns a new communicator over all of them, row after row.
///
/// `outer` may be null in some columns. If it is in all, the result is null. Throws a `UsageError`
/// that starts with `what` if the groups form no grid.
std::shared_ptr<Communicator> grid_of(Communicator& inner, Communicator* outer,
                                      const char* what = "The groups");

}  // namespace isograd
