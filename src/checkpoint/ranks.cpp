#include "checkpoint/ranks.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <isograd/error.h>

#include <numeric>

#include "base/text.h"
#include "checkpoint/elements.h"
#include "comm/communicator.h"
#include "device/errors.h"

namespace isograd::checkpoint {
namespace {

enum Outcome : std::int64_t { Done, Misused, Failed };

/// What the ranks tell each other about a step.
enum Column : std::int64_t { PurposeColumn, OutcomeColumn, SizeColumn, Columns };

const char* name_of(CheckpointRanks::SaveOrLoad direction) {
  return direction == CheckpointRanks::SaveOrLoad::Save ? "save" : "load";
}

/// With the result of `work`, or the message of its error.
std::pair<Outcome, std::string> attempt(c10::function_ref<std::string()> work) {
  try {
    return {Done, work()};
  } catch (const UsageError& error) {
    return {Misused, error.what()};
  } catch (const std::exception& error) {
    return {Failed, message_of(error)};
  }
}

}  // namespace

CheckpointRanks::CheckpointRanks(std::shared_ptr<Communicator> comm, SaveOrLoad direction)
    : comm_(std::move(comm)), direction_(direction) {}

int CheckpointRanks::rank() const {
  return comm_ ? comm_->info().rank : 0;
}

int CheckpointRanks::size() const {
  return comm_ ? comm_->info().size() : 1;
}

Deadline CheckpointRanks::deadline() const {
  return comm_ ? Deadline(comm_->info().timeout / 2) : local_deadline();
}

CheckpointRanks::Results CheckpointRanks::run_and_agree(
    c10::function_ref<std::string()> work) const {
  if (size() == 1) {
    return {work()};
  }
  const GroupInfo& info = comm_->info();
  auto [outcome, own] = attempt(work);
  const std::vector<std::int64_t> row{static_cast<std::int64_t>(direction_), outcome,
                                      std::ssize(own)};
  const at::Tensor table = at::empty({size(), Columns}, at::kLong);
  comm_->run(Operation::all_gather(info, table, at::tensor(row)), name_of(direction_));

  const auto rows = table.accessor<std::int64_t, 2>();
  Results results{std::move(own)};
  std::vector<int> failed;
  int first_failed = 0;
  for (int rank = 0; rank < size(); ++rank) {
    if (rows[rank][PurposeColumn] != rows[0][PurposeColumn]) {
      throw UsageError(text("Of ranks ", info.members[0], " and ", info.members[rank],
                            ", one called save and the other load. Every rank must make the same "
                            "calls in the same order."));
    }
    results.sizes.push_back(rows[rank][SizeColumn]);
    if (rows[rank][OutcomeColumn] != Done) {
      first_failed = failed.empty() ? rank : first_failed;
      failed.push_back(info.members[rank]);
    }
  }
  if (failed.empty()) {
    return results;
  }
  const std::string message = text(name_of(direction_), " failed on ", rank_list(failed),
                                   failed.size() > 1 ? text(". On rank ", failed[0]) : "", ": ",
                                   broadcast(results, first_failed));
  if (rows[first_failed][OutcomeColumn] == Misused) {
    throw UsageError(message);
  }
  throw Error(message);
}

std::string CheckpointRanks::broadcast(const Results& results, int root) const {
  if (size() == 1 || results.sizes[root] == 0) {
    return rank() == root ? results.own : "";
  }
  const at::Tensor bytes =
      rank() == root ? tensor_of(results.own) : at::empty({results.sizes[root]}, at::kByte);
  comm_->run(Operation::broadcast(comm_->info(), bytes, root), name_of(direction_));
  return std::string(bytes_of(bytes));
}

void CheckpointRanks::on_all(c10::function_ref<void()> work) const {
  run_and_agree([&] {
    work();
    return std::string();
  });
}

std::vector<std::string> CheckpointRanks::gather(c10::function_ref<std::string()> work) const {
  Results results = run_and_agree(work);
  if (size() == 1) {
    return {std::move(results.own)};
  }
  std::vector<std::int64_t> sent(size());
  sent[0] = std::ssize(results.own);
  const std::vector<std::int64_t> received =
      rank() == 0 ? results.sizes : std::vector<std::int64_t>(size());
  const at::Tensor bytes = at::empty({std::reduce(received.begin(), received.end())}, at::kByte);
  comm_->run(Operation::all_to_all(comm_->info(), bytes, tensor_of(results.own), received, sent),
             name_of(direction_));

  std::vector<std::string> all;
  if (rank() == 0) {
    std::string_view rest = bytes_of(bytes);
    for (const std::int64_t size : received) {
      all.emplace_back(rest.substr(0, size));
      rest.remove_prefix(size);
    }
  }
  return all;
}

std::string CheckpointRanks::share(c10::function_ref<std::string()> work) const {
  return broadcast(run_and_agree([&] { return rank() == 0 ? work() : std::string(); }), 0);
}

Deadline local_deadline() {
  return Deadline(Settings::from_environment().timeout);
}

}  // namespace isograd::checkpoint
