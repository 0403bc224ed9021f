#include "comm/agreement.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <isograd/error.h>

#include <algorithm>
#include <sstream>

#include "base/text.h"
#include "device/errors.h"
#include "job/job.h"

namespace isograd {

void all_gather_bytes(const CallScope& scope, std::span<std::byte> all,
                      std::span<const std::byte> own) {
  // The tensors own their memory, as a transport may still use it after a failed call has thrown.
  const at::Tensor input = at::empty({std::ssize(own)}, at::kByte);
  const at::Tensor output = at::empty({std::ssize(all)}, at::kByte);
  std::ranges::copy(own, static_cast<std::byte*>(input.data_ptr()));
  scope.perform(Operation::all_gather(scope.info(), output, input));
  std::copy_n(static_cast<const std::byte*>(output.const_data_ptr()), all.size(), all.begin());
}

std::string broadcast_text(const CallScope& scope, const std::string& value, int root) {
  const at::Tensor length = at::full({}, static_cast<std::int64_t>(value.size()), at::kLong);
  scope.perform(Operation::broadcast(scope.info(), length, root));
  const at::Tensor bytes = at::empty({length.item<std::int64_t>()}, at::kByte);
  auto* characters = static_cast<char*>(bytes.data_ptr());
  value.copy(characters, bytes.nbytes());
  scope.perform(Operation::broadcast(scope.info(), bytes, root));
  return {characters, characters + bytes.nbytes()};
}

std::vector<std::string> all_gather_text(const CallScope& scope, const std::string& own) {
  const std::vector<std::size_t> sizes = all_gather_value(scope, own.size());
  std::vector<char> padded(own.begin(), own.end());
  padded.resize(std::ranges::max(sizes));
  std::vector<std::string> texts(sizes.size());
  if (!padded.empty()) {
    for (std::size_t rank = 0; const std::vector<char>& row : all_gather_values(scope, padded)) {
      texts[rank].assign(row.data(), sizes[rank]);
      ++rank;
    }
  }
  return texts;
}

void all_or_none(Communicator& comm, const char* what, c10::function_ref<void()> action) {
  std::exception_ptr error;
  std::optional<LocalFailure> own;
  try {
    action();
  } catch (const std::exception& caught) {
    error = std::current_exception();
    own = LocalFailure{message_of(caught)};
  }
  std::optional<AgreedFailure> failure;
  comm.run("a set-up",
           [&](const CallScope& scope) { failure = agree_on_failure(scope, own).failure; });
  if (error) {
    std::rethrow_exception(error);
  }
  if (failure) {
    throw UsageError(
        text("Rank ", failure->ranks.front(), " could not ", what, ": ", failure->first.message));
  }
}

void require_equal(const CallScope& scope, const std::vector<std::string>& lines,
                   const char* remedy, const char* subject) {
  const GroupInfo& info = scope.info();
  std::string own;
  for (const std::string& line : lines) {
    own += line + '\0';
  }
  const std::string first = broadcast_text(scope, own, 0);
  if (first != own) {
    std::istringstream theirs(first);
    std::string expected;
    std::size_t index = 0;
    while (std::getline(theirs, expected, '\0') && index < lines.size() &&
           expected == lines[index]) {
      ++index;
    }
    info.job->fail(
        Fault::Mismatch,
        text(subject, " differs between ranks: rank ", info.members[0], " has ",
             theirs ? expected : "nothing more", ", rank ", info.members[info.rank], " has ",
             index < lines.size() ? lines[index] : "nothing more", ". ", remedy));
  }
  scope.perform(Operation::barrier());
}

bool holds_on_all_ranks(const CallScope& scope, bool holds) {
  const at::Tensor all = at::full({}, holds, at::kBool);
  scope.perform(Operation::all_reduce(all, ReduceOp::Min));
  return all.item<bool>();
}

}  // namespace isograd
