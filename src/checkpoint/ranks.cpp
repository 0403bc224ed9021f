#include "checkpoint/ranks.h"

#include <ATen/ops/empty.h>
#include <isograd/error.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <optional>

#include "base/settings.h"
#include "base/text.h"
#include "checkpoint/elements.h"
#include "comm/agreement.h"
#include "comm/communicator.h"
#include "device/errors.h"

namespace isograd::checkpoint {
namespace {

/// What each rank tells the others after its local work.
struct WorkSummary {
  SaveOrLoad call;
  std::int64_t result_size;
};

const char* name_of_call(SaveOrLoad call) {
  static constexpr std::array kNames{"save", "save_async", "load"};
  return kNames.at(static_cast<std::size_t>(call));
}

}  // namespace

CheckpointRanks::CheckpointRanks(std::shared_ptr<Communicator> comm, SaveOrLoad call)
    : comm_(std::move(comm)), call_(call) {}

const char* CheckpointRanks::call_name() const {
  return name_of_call(call_);
}

int CheckpointRanks::rank() const {
  return comm_ ? comm_->info().rank : 0;
}

int CheckpointRanks::size() const {
  return comm_ ? comm_->info().size() : 1;
}

Deadline CheckpointRanks::deadline() const {
  return comm_ ? Deadline(comm_->info().timeout.get() / 2) : local_deadline();
}

CheckpointRanks::WorkResults CheckpointRanks::run_and_agree(
    c10::function_ref<std::string()> work) const {
  if (size() == 1) {
    return {work()};
  }
  WorkResults results;
  std::optional<LocalFailure> own_failure;
  try {
    results.own = work();
  } catch (const std::exception& error) {
    own_failure =
        LocalFailure{message_of(error), dynamic_cast<const UsageError*>(&error) != nullptr};
  }
  Agreement<WorkSummary> agreement;
  comm_->run(call_name(), [&](const CallScope& scope) {
    agreement = agree_on_failure(scope, own_failure, WorkSummary{call_, std::ssize(results.own)});
  });

  const std::vector<int>& members = comm_->info().members;
  for (int rank = 0; rank < size(); ++rank) {
    if (agreement.values[rank].call != agreement.values[0].call) {
      const auto [one, other] = std::minmax(agreement.values[0].call, agreement.values[rank].call);
      throw UsageError(text("Of ranks ", members[0], " and ", members[rank], ", one called ",
                            name_of_call(one), " and the other ", name_of_call(other),
                            ". Every rank must make the same calls in the same order."));
    }
    results.sizes.push_back(agreement.values[rank].result_size);
  }
  if (!agreement.failure) {
    return results;
  }
  const auto& [failed, first] = *agreement.failure;
  const std::string message =
      text(call_name(), " failed on ", rank_list(failed),
           failed.size() > 1 ? text(". On rank ", failed[0]) : "", ": ", first.message);
  if (first.is_usage_error) {
    throw UsageError(message);
  }
  throw Error(message);
}

void CheckpointRanks::on_all(c10::function_ref<void()> work) const {
  run_and_agree([&] {
    work();
    return std::string();
  });
}

std::vector<std::string> CheckpointRanks::gather(c10::function_ref<std::string()> work) const {
  WorkResults results = run_and_agree(work);
  if (size() == 1) {
    return {std::move(results.own)};
  }
  std::vector<std::int64_t> sent(size());
  sent[0] = std::ssize(results.own);
  const std::vector<std::int64_t> received =
      rank() == 0 ? results.sizes : std::vector<std::int64_t>(size());
  const at::Tensor bytes = at::empty({std::reduce(received.begin(), received.end())}, at::kByte);
  comm_->run(Operation::all_to_all(comm_->info(), bytes, tensor_of(results.own), received, sent),
             call_name());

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
  std::string result = run_and_agree([&] { return rank() == 0 ? work() : std::string(); }).own;
  if (size() > 1) {
    comm_->run(call_name(),
               [&](const CallScope& scope) { result = broadcast_text(scope, result, 0); });
  }
  return result;
}

Deadline local_deadline() {
  return Deadline(Settings::from_environment().timeout);
}

}  // namespace isograd::checkpoint
