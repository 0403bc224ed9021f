#pragma once

// A message is a frame whose head holds a `MessageHeader`, a function's name, the references, the
// tensors and then the values, which refer to those two lists by position.

#include <isograd/detail/rpc_values.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "compat/tensor.h"
#include "rpc/bytes.h"
#include "rpc/frame.h"
#include "rpc/tensors.h"

namespace isograd::rpc {

using detail::FuturePtr;
using detail::Reference;
using detail::ReferencePtr;
using detail::Values;

inline constexpr int kNestingLimit = 64;

enum class MessageKind : std::uint32_t {
  Request,
  /// A request that gets no answer.
  OneWay,
  Result,
  /// Its values are an exception's type and text.
  Failure,
};

/// Ties a message to a context of distributed autograd. Zeros for none.
struct AutogradTag {
  std::int64_t context = 0;
  std::int64_t time = 0;
};

struct MessageHeader {
  MessageKind kind = MessageKind::Request;
  /// How many calls wait for this one.
  std::uint32_t depth = 0;
  /// The caller's number for the call.
  std::uint64_t call = 0;
  /// The reference that keeps the result on the callee, or zero.
  std::uint64_t owner = 0;
  AutogradTag tag;
};

struct ReferenceName {
  std::int64_t owner = 0;
  std::uint64_t id = 0;
};

/// An object that only Python can read. Its tensors and references travel beside it.
struct Pickle {
  std::string bytes;
  Values attachments;
};

/// A message that is ready to leave, but for its header.
class MessageWriter {
 public:
  /// Throws a `UsageError` for values that cannot travel, or that are beyond a limit.
  MessageWriter(std::string_view function, const Values& values, const DeviceMap& devices = {});

  [[nodiscard]] std::uint64_t size() const { return size_; }
  /// Each once.
  [[nodiscard]] const std::vector<at::Tensor>& tensors() const { return tensors_; }
  [[nodiscard]] const std::vector<ReferencePtr>& references() const { return references_; }
  const OutgoingFrame& frame(const MessageHeader& header);

 private:
  void put_value(std::string& bytes, const c10::IValue& value, int depth);
  void put_values(std::string& bytes, c10::ArrayRef<c10::IValue> values, int depth);

  std::vector<at::Tensor> tensors_;
  std::unordered_map<TensorId, std::uint64_t> positions_;
  std::vector<ReferencePtr> references_;
  std::vector<at::Tensor> blobs_;
  OutgoingFrame frame_;
  std::uint64_t size_ = 0;
};

/// Reads a message, which must outlive it. Call the functions in this order, each once. They throw
/// for a malformed message, and take memory in proportion to its size.
class MessageReader {
 public:
  explicit MessageReader(Frame& frame);

  [[nodiscard]] const MessageHeader& header() const { return header_; }
  [[nodiscard]] std::string_view function() const { return function_; }
  std::vector<ReferenceName> take_references();
  std::vector<at::Tensor> take_tensors(const DeviceMap& devices);
  Values take_values(const std::vector<ReferencePtr>& references,
                     const std::vector<at::Tensor>& tensors);

 private:
  c10::IValue take_value(int depth);
  Values take_list(int depth);

  ByteReader reader_;
  std::span<Blob> blobs_;
  MessageHeader header_;
  std::string_view function_;
  std::span<const ReferencePtr> references_;
  std::span<const at::Tensor> tensors_;
};

}  // namespace isograd::rpc
