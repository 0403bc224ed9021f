#include "comm/grid.h"

#include <ATen/core/functional.h>
#include <ATen/ops/from_blob.h>
#include <isograd/detail/init_over.h>
#include <isograd/error.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include "base/text.h"
#include "comm/agreement.h"
#include "comm/communicator.h"
#include "job/job.h"

namespace isograd {
namespace {

constexpr const char* kJoining = "the joining of two groups";

/// A rank's place in its row or its column. The size is zero if it has no such group.
struct Position {
  int rank = 0;
  int size = 0;

  bool operator==(const Position&) const = default;
};

Position position_in(const Communicator* comm) {
  return comm != nullptr ? Position{comm->info().rank, comm->info().size()} : Position{};
}

template <typename T>
std::vector<T> gather_over(Communicator& comm, const T& own) {
  std::vector<T> all;
  comm.run(kJoining, [&](const CallScope& scope) { all = all_gather_value(scope, own); });
  return all;
}

/// Communicates over the grid before it has a communicator: within the rows, and between them
/// through one column, the bridge.
struct Bridge {
  Communicator& inner;
  /// Null outside the bridge.
  Communicator* outer;
  int column;

  void all_gather(std::span<std::byte> all, std::span<const std::byte> own) const {
    std::vector<std::byte> row(own.size() * inner.info().size());
    inner.run(kJoining, [&](const CallScope& scope) { all_gather_bytes(scope, row, own); });
    if (outer != nullptr) {
      outer->run(kJoining, [&](const CallScope& scope) { all_gather_bytes(scope, all, row); });
    }
    const at::Tensor bytes = at::from_blob(all.data(), {std::ssize(all)}, at::kByte);
    inner.run(Operation::broadcast(inner.info(), bytes, column), kJoining);
  }
};

}  // namespace

std::shared_ptr<Communicator> grid_of(Communicator& inner, Communicator* outer, const char* what) {
  struct Column {
    Position row;
    bool is_straight;
    bool is_in_same_job;
  };
  const auto all_alike = [](const auto& values) {
    return std::ranges::count(values, values.front()) == std::ssize(values);
  };
  const std::vector<Column> columns = gather_over(
      inner, Column{position_in(outer),
                    outer == nullptr || all_alike(gather_over(*outer, position_in(&inner))),
                    outer == nullptr || &outer->job() == &inner.job()});
  const auto bridge =
      std::ranges::find_if(columns, [](const Column& each) { return each.row.size > 0; });
  if (bridge == columns.end()) {
    return nullptr;
  }
  if (!std::ranges::all_of(columns, [&](const Column& each) {
        return each.is_straight && (each.row.size == 0 || each.row == bridge->row);
      })) {
    throw UsageError(text(what,
                          " must cross as the dimensions of a device mesh do: the ranks of one "
                          "must all have the same rank in the other."));
  }

  const auto column = static_cast<int>(bridge - columns.begin());
  const Bridge across{inner, column == inner.info().rank ? outer : nullptr, column};
  const int size = bridge->row.size * inner.info().size();
  if (!std::ranges::all_of(columns, &Column::is_in_same_job)) {
    // Process groups of other backends have a job each, so the grid needs one too.
    const auto all_gather = [&](const void* own, void* all, int bytes) {
      across.all_gather({static_cast<std::byte*>(all), static_cast<std::size_t>(bytes) * size},
                        {static_cast<const std::byte*>(own), static_cast<std::size_t>(bytes)});
    };
    return Internals::comm(detail::init_over(
        all_gather, (bridge->row.rank * inner.info().size()) + inner.info().rank, size,
        {.timeout = inner.info().timeout.get(), .exact = inner.context().settings.exact}));
  }

  struct Member {
    int rank;
    /// The first member's names the communicator.
    std::array<char, 32> token;
  };
  Member own{inner.job().rank(), {}};
  random_token().copy(own.token.data(), own.token.size());
  std::vector<Member> members(size);
  across.all_gather(std::as_writable_bytes(std::span(members)), std::as_bytes(std::span(&own, 1)));
  const auto& token = members.front().token;
  return Communicator::open(inner.context(), "grid " + std::string(token.begin(), token.end()),
                            c10::fmap(members, [](const Member& each) { return each.rank; }),
                            SharedTimeout(inner.info().timeout.get()));
}

}  // namespace isograd
