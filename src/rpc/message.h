#pragma once

// A message is a frame whose head holds, in order: a `MessageHeader`, the function's name, the list
// of references, the list of tensors, and the values. A value names a reference or a tensor by its
// position in the list.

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
  /// The answer of a function that threw. Its values are the exception's type and text.
  Failure,
};

/// The distributed autograd context in which a message was sent, and the Lamport time at which it
/// left. Both are zero outside a context.
struct AutogradTag {
  std::int64_t context = 0;
  std::int64_t time = 0;
};

struct MessageHeader {
  MessageKind kind = MessageKind::Request;
  /// How deeply the call is nested in other calls, which wait for it. Deeper calls run first.
  std::uint32_t depth = 0;
  /// The caller's number for the call.
  std::uint64_t call = 0;
  /// For `remote`, the id of the reference under which the callee keeps the result. Otherwise zero.
  std::uint64_t owner = 0;
  AutogradTag tag;
};

/// How a message identifies an `RRef`: the owner's rank, and a `unique_id`.
struct ReferenceName {
  std::int64_t owner = 0;
  std::uint64_t id = 0;
};

/// A pickled Python object. Its tensors and references are kept out of the bytes, as attachments,
/// so that the library can see them.
struct Pickle {
  std::string bytes;
  Values attachments;
};

/// Serialises a message. The header is added last, because the call's number is not known before.
class MessageWriter {
 public:
  /// Throws a `UsageError` for values that cannot travel, or that are beyond a limit.
  MessageWriter(std::string_view function, const Values& values, const DeviceMap& devices = {});

  [[nodiscard]] std::uint64_t size() const { return size_; }
  /// The tensors among the values, each listed once.
  [[nodiscard]] const std::vector<at::Tensor>& tensors() const { return tensors_; }
  [[nodiscard]] const std::vector<ReferencePtr>& references() const { return references_; }
  /// Fills in the header. The frame refers to this writer and to the tensors' memory.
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

/// Deserialises a frame, which must outlive the reader. Call the `take_` functions in this order,
/// each once. They throw for a malformed message, and allocate only in proportion to its size.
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
