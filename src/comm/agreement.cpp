#include "comm/agreement.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <isograd/error.h>

#include <sstream>

#include "base/text.h"
#include "device/errors.h"

namespace isograd {

std::string broadcast_text(const Session& session, const std::string& value, int root) {
  const at::Tensor length = at::full({}, static_cast<std::int64_t>(value.size()), at::kLong);
  session.perform(Operation::broadcast(session.team(), length, root));
  const at::Tensor bytes = at::empty({length.item<std::int64_t>()}, at::kByte);
  auto* characters = static_cast<char*>(bytes.data_ptr());
  value.copy(characters, bytes.nbytes());
  session.perform(Operation::broadcast(session.team(), bytes, root));
  return {characters, characters + bytes.nbytes()};
}

std::string first_text(const Session& session, const std::string& value) {
  const Team& team = session.team();
  const at::Tensor first = at::full({}, value.empty() ? team.size() : team.rank, at::kInt);
  session.perform(Operation::all_reduce(first, ReduceOp::Min));
  const int root = first.item<int>();
  return root < team.size() ? broadcast_text(session, value, root) : "";
}

void all_or_none(Channel& channel, const char* what, c10::function_ref<void()> action) {
  std::exception_ptr error;
  std::string message;
  try {
    action();
  } catch (const std::exception& caught) {
    error = std::current_exception();
    message = text("Rank ", channel.job().rank(), " could not ", what, ": ", message_of(caught));
  }
  channel.run("a set-up", [&](const Session& session) { message = first_text(session, message); });
  if (error) {
    std::rethrow_exception(error);
  }
  if (!message.empty()) {
    throw UsageError(message);
  }
}

void require_equal(const Session& session, const std::vector<std::string>& lines,
                   const char* remedy, const char* subject) {
  const Team& team = session.team();
  std::string own;
  for (const std::string& line : lines) {
    own += line + '\0';
  }
  const std::string first = broadcast_text(session, own, 0);
  if (first != own) {
    std::istringstream theirs(first);
    std::string expected;
    std::size_t index = 0;
    while (std::getline(theirs, expected, '\0') && index < lines.size() &&
           expected == lines[index]) {
      ++index;
    }
    team.job->fail(
        Fault::Mismatch,
        text(subject, " differs between ranks: rank ", team.members[0], " has ",
             theirs ? expected : "nothing more", ", rank ", team.members[team.rank], " has ",
             index < lines.size() ? lines[index] : "nothing more", ". ", remedy));
  }
  session.perform(Operation::barrier());
}

}  // namespace isograd
