#include "comm/signature.h"

#include <algorithm>
#include <array>

#include "base/text.h"

namespace isograd {
namespace {

std::string describe_arguments(const Signature& signature, const Signature& other) {
  std::string arguments = "nothing";
  if (signature.dtype != at::ScalarType::Undefined) {
    arguments = signature.count < 0 ? name_of(signature.dtype)
                                    : describe_elements(signature.count, signature.dtype);
  }
  if (signature.dtype != at::ScalarType::Undefined && signature.device != other.device) {
    arguments += text(" on ", signature.device);
  }
  if (signature.kind == other.kind && signature.op != other.op) {
    arguments += text(" with the operation ", name_of(signature.op));
  }
  if (signature.root >= 0 && signature.root != other.root) {
    arguments += text(" with root ", signature.root);
  }
  return arguments;
}

std::string describe_call(const Signature& signature, const Signature& other) {
  if (signature.kind == other.kind) {
    return "passed " + describe_arguments(signature, other);
  }
  const bool has_data = signature.dtype != at::ScalarType::Undefined;
  return text("called ", name_of(signature.kind),
              has_data ? " on " + describe_arguments(signature, other) : "");
}

}  // namespace

const char* name_of(CollectiveKind kind) {
  static constexpr std::array kNames{"all_reduce",
                                     "reduce",
                                     "broadcast",
                                     "all_gather",
                                     "gather",
                                     "scatter",
                                     "reduce_scatter",
                                     "all_to_all",
                                     "barrier",
                                     "split",
                                     "the constructor of an isograd object"};
  return kNames.at(static_cast<std::size_t>(kind));
}

const char* name_of(ReduceOp op) {
  static constexpr std::array kNames{"sum", "average", "product", "min",
                                     "max", "bit_and", "bit_or",  "bit_xor"};
  return kNames.at(static_cast<std::size_t>(op));
}

std::string name_of(at::ScalarType dtype) {
  try {
    return std::string(c10::getDtypeNames(dtype).first);
  } catch (const std::exception&) {
    return c10::toString(dtype);
  }
}

std::string describe_elements(std::int64_t count, at::ScalarType dtype) {
  return text(count, " ", name_of(dtype));
}

std::string CollectiveCall::name() const {
  return purpose == nullptr ? text(name_of(signature.kind), " #", number) : purpose;
}

std::string describe_mismatch(const CollectiveCall& call, std::span<const Signature> signatures,
                              std::span<const int> members) {
  const Signature& first = signatures.front();
  const auto odd = std::ranges::find_if(signatures, [&](const auto& s) { return s != first; });
  const bool same_kind = odd->kind == first.kind;
  return text(same_kind || call.purpose != nullptr ? call.name() : text("Call #", call.number),
              " differs between ranks: rank ", members.front(), " ", describe_call(first, *odd),
              ", rank ", members[odd - signatures.begin()], " ", describe_call(*odd, first),
              ". Every rank must make the same calls in the same order.");
}

std::string describe_transfer_mismatch(const std::string& call, int sender, const std::string& sent,
                                       int receiver, const std::string& expected) {
  return text(call, " differs between ranks: rank ", sender, " sends ", sent, ", rank ", receiver,
              " expects ", expected, ". Both must pass the same dtype and number of elements.");
}

}  // namespace isograd
