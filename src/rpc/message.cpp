#include "rpc/message.h"

#include <isograd/error.h>

#include <cstring>

#include "base/text.h"
#include "rpc/references.h"

namespace isograd::rpc {
namespace {

enum class ValueCode : std::uint8_t {
  None,
  False,
  True,
  Int,
  Double,
  String,
  Tensor,
  List,
  Tuple,
  Dict,
  Reference,
  Pickle,
};

template <typename Item>
const Item& item_at(std::span<const Item> items, ByteReader& reader) {
  const auto position = reader.take<std::uint64_t>();
  if (position >= items.size()) {
    refuse_malformed("it refers to a tensor or a reference that it lacks");
  }
  return items[position];
}

c10::Dict<c10::IValue, c10::IValue> dict_of(const Values& keys_and_values) {
  c10::Dict<c10::IValue, c10::IValue> items(c10::AnyType::get(), c10::AnyType::get());
  for (std::size_t index = 0; index + 1 < keys_and_values.size(); index += 2) {
    items.insert(keys_and_values[index], keys_and_values[index + 1]);
  }
  return items;
}

}  // namespace

MessageWriter::MessageWriter(std::string_view function, const Values& values,
                             const DeviceMap& devices) {
  std::string body;
  put_values(body, values, 0);

  std::string& head = frame_.head;
  put(head, MessageHeader());
  put_text(head, function);
  put<std::uint64_t>(head, references_.size());
  for (const ReferencePtr& reference : references_) {
    put(head, reference->name());
  }
  put<std::uint64_t>(head, tensors_.size());
  for (const at::Tensor& tensor : tensors_) {
    put_tensor(head, blobs_, tensor, devices);
  }
  head += body;
  for (const at::Tensor& blob : blobs_) {
    frame_.blobs.emplace_back(static_cast<const std::byte*>(blob.const_data_ptr()), blob.nbytes());
  }
  size_ = frame_.checked_size();
}

const OutgoingFrame& MessageWriter::frame(const MessageHeader& header) {
  std::memcpy(frame_.head.data(), &header, sizeof header);
  return frame_;
}

// NOLINTBEGIN(misc-no-recursion): bounded by kNestingLimit.
void MessageWriter::put_values(std::string& bytes, c10::ArrayRef<c10::IValue> values, int depth) {
  if (depth > kNestingLimit) {
    throw UsageError(text("A value is nested more than ", kNestingLimit, " levels deep."));
  }
  put<std::uint64_t>(bytes, values.size());
  for (const c10::IValue& value : values) {
    put_value(bytes, value, depth + 1);
  }
}

void MessageWriter::put_value(std::string& bytes, const c10::IValue& value, int depth) {
  if (value.isNone() || (value.isTensor() && !value.toTensor().defined())) {
    put(bytes, ValueCode::None);
  } else if (value.isBool()) {
    put(bytes, value.toBool() ? ValueCode::True : ValueCode::False);
  } else if (value.isInt()) {
    put(bytes, ValueCode::Int);
    put(bytes, value.toInt());
  } else if (value.isDouble()) {
    put(bytes, ValueCode::Double);
    put(bytes, value.toDouble());
  } else if (value.isString()) {
    put(bytes, ValueCode::String);
    put_text(bytes, value.toStringRef());
  } else if (value.isTensor()) {
    const auto [entry, is_new] = positions_.try_emplace(id_of(value.toTensor()), tensors_.size());
    if (is_new) {
      tensors_.push_back(value.toTensor());
    }
    put(bytes, ValueCode::Tensor);
    put(bytes, entry->second);
  } else if (value.isList() || value.isTuple()) {
    put(bytes, value.isList() ? ValueCode::List : ValueCode::Tuple);
    put_values(bytes, detail::items_of(value), depth);
  } else if (value.isGenericDict()) {
    Values keys_and_values;
    for (const auto& item : value.toGenericDict()) {
      keys_and_values.insert(keys_and_values.end(), {item.key(), item.value()});
    }
    put(bytes, ValueCode::Dict);
    put_values(bytes, keys_and_values, depth);
  } else if (const auto* pickle = detail::unbox<Pickle>(value)) {
    put(bytes, ValueCode::Pickle);
    put_text(bytes, pickle->bytes);
    put_values(bytes, pickle->attachments, depth);
  } else if (const auto* reference = detail::unbox<ReferencePtr>(value)) {
    static_cast<void>((*reference)->agent());  // It throws for one of an earlier `init_rpc`.
    put(bytes, ValueCode::Reference);
    put<std::uint64_t>(bytes, references_.size());
    references_.push_back(*reference);
  } else if (const auto* boxed = value.isCapsule()
                                     ? dynamic_cast<detail::Boxed*>(value.toCapsule().get())
                                     : nullptr) {
    put_value(bytes, boxed->portable(), depth);
  } else {
    throw UsageError(text("A ", value.tagKind(), " cannot travel to another worker."));
  }
}

MessageReader::MessageReader(Frame& frame)
    : reader_(frame.head),
      blobs_(frame.blobs),
      header_(reader_.take<MessageHeader>()),
      function_(reader_.take_text()) {
  if (header_.kind > MessageKind::Failure) {
    refuse_malformed("its kind is unknown");
  }
}

std::vector<ReferenceName> MessageReader::take_references() {
  std::vector<ReferenceName> names;
  for (auto left = reader_.take<std::uint64_t>(); left > 0; --left) {
    names.push_back(reader_.take<ReferenceName>());
  }
  return names;
}

std::vector<at::Tensor> MessageReader::take_tensors(const DeviceMap& devices) {
  std::vector<at::Tensor> tensors;
  for (auto left = reader_.take<std::uint64_t>(); left > 0; --left) {
    tensors.push_back(take_tensor(reader_, blobs_, devices));
  }
  return tensors;
}

Values MessageReader::take_values(const std::vector<ReferencePtr>& references,
                                  const std::vector<at::Tensor>& tensors) {
  references_ = references;
  tensors_ = tensors;
  Values values = take_list(0);
  if (!reader_.at_end() || !blobs_.empty()) {
    refuse_malformed("it goes on after its end");
  }
  return values;
}

Values MessageReader::take_list(int depth) {
  if (depth > kNestingLimit) {
    refuse_malformed("it is nested too deeply");
  }
  Values values;
  for (auto left = reader_.take<std::uint64_t>(); left > 0; --left) {
    values.push_back(take_value(depth + 1));
  }
  return values;
}

c10::IValue MessageReader::take_value(int depth) {
  switch (reader_.take<ValueCode>()) {
    case ValueCode::None:
      return {};
    case ValueCode::False:
      return false;
    case ValueCode::True:
      return true;
    case ValueCode::Int:
      return reader_.take<std::int64_t>();
    case ValueCode::Double:
      return reader_.take<double>();
    case ValueCode::String:
      return std::string(reader_.take_text());
    case ValueCode::Tensor:
      return item_at(tensors_, reader_);
    case ValueCode::List:
      return detail::Convert::to_value(take_list(depth));
    case ValueCode::Tuple:
      return c10::ivalue::Tuple::create(take_list(depth));
    case ValueCode::Dict:
      return dict_of(take_list(depth));
    case ValueCode::Reference:
      return detail::box(item_at(references_, reader_));
    case ValueCode::Pickle:
      return detail::box(Pickle{std::string(reader_.take_text()), take_list(depth)});
  }
  refuse_malformed("a value is of an unknown kind");
}
// NOLINTEND(misc-no-recursion)

}  // namespace isograd::rpc
