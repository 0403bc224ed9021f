#pragma once

#include <c10/core/DeviceType.h>
#include <c10/core/ScalarType.h>
#include <isograd/group.h>

#include <cstdint>
#include <span>
#include <string>

namespace isograd {

enum class CollectiveKind : std::uint8_t {
  AllReduce,
  Reduce,
  Broadcast,
  AllGather,
  Gather,
  Scatter,
  ReduceScatter,
  AllToAll,
  Barrier,
  SplitGroup,
  DuplicateGroup,
};

/// What all ranks must agree on in a collective. It is sent as bytes, so it must have no padding.
struct Signature {
  CollectiveKind kind = CollectiveKind::Barrier;
  ReduceOp op = ReduceOp::Sum;
  at::ScalarType dtype = at::ScalarType::Undefined;
  c10::DeviceType device = c10::kCPU;
  std::int32_t root = -1;
  /// Elements per rank, or -1 where ranks may differ.
  std::int64_t count = -1;

  bool operator==(const Signature&) const = default;
};

const char* name_of(CollectiveKind kind);
const char* name_of(ReduceOp op);
/// As Python names it: "float32".
std::string name_of(at::ScalarType dtype);
/// "1000 float32".
std::string describe_elements(std::int64_t count, at::ScalarType dtype);

/// A collective in progress.
struct CollectiveCall {
  Signature signature;
  /// Its position among the calls on its communicator, from 1.
  std::uint64_t number = 0;
  /// Names a call that the library makes for itself, in messages. Null for a user's call.
  const char* purpose = nullptr;

  /// "all_reduce #42".
  [[nodiscard]] std::string name() const;
  /// The purpose, or else the name of the kind. A literal, for spans and counters.
  [[nodiscard]] const char* title() const {
    return purpose != nullptr ? purpose : name_of(signature.kind);
  }
};

/// The message for signatures that are not all equal. `members` are their ranks in the job.
std::string describe_mismatch(const CollectiveCall& call, std::span<const Signature> signatures,
                              std::span<const int> members);

/// The message for a receiver that expects other data than was sent. Ranks are those of the job.
std::string describe_transfer_mismatch(const std::string& call, int sender, const std::string& sent,
                                       int receiver, const std::string& expected);

}  // namespace isograd
