#include "checkpoint/part.h"

#include <ATen/ops/empty.h>
#include <isograd/error.h>

#include <algorithm>

#include "base/text.h"
#include "checkpoint/elements.h"

namespace isograd::checkpoint {
namespace {

/// Each block has a checksum. The format fixes this size.
constexpr std::int64_t kBlockBytes = std::int64_t{1} << 20;

SafetensorsHeader::TensorInfo info_for(const StoredTensor& stored, int rank) {
  const std::int64_t size = stored.spec.range(rank).size;
  SafetensorsHeader::TensorInfo info{
      .tag = std::string(stored.dtype->tag),
      .shape = stored.spec.owners() == 1 ? stored.shape : std::vector{size},
      .bytes = size * stored.item_bytes()};
  // The format fixes the dtypes that are stored as bytes.
  if (info.tag.empty() || stored.dtype->type == at::kFloat8_e8m0fnu) {
    info.tag = "U8";
    info.shape.push_back(stored.item_bytes());
  }
  return info;
}

std::size_t checksum_digits(const SafetensorsHeader::TensorInfo& info) {
  return (info.bytes + kBlockBytes - 1) / kBlockBytes * kChecksumDigits;
}

/// Memory for one block at a time of a range with `size` elements.
class Blocks {
 public:
  Blocks(const StoredTensor& stored, std::int64_t size)
      : size_(size),
        length_(kBlockBytes / stored.item_bytes()),
        buffer_(at::empty({std::min(length_, size)}, stored.dtype->type)) {}

  /// In elements. The last block may be shorter.
  [[nodiscard]] std::int64_t length() const { return length_; }
  [[nodiscard]] at::Tensor buffer_for(std::int64_t block) const {
    return buffer_.narrow(0, 0, std::min(length_, size_ - block * length_));
  }

 private:
  std::int64_t size_;
  std::int64_t length_;
  at::Tensor buffer_;
};

using BlockVisitor = c10::function_ref<void(std::string_view)>;

void for_each_block(std::string_view bytes, BlockVisitor visit) {
  for (std::size_t offset = 0; offset < bytes.size(); offset += kBlockBytes) {
    visit(bytes.substr(offset, kBlockBytes));
  }
}

/// `range` is of the item's tensor, which may have any strides and device.
void for_each_copied_block(const WriteItem& item, ShardSpec::Range range, BlockVisitor visit) {
  const Blocks blocks(item.stored, range.size);
  for (std::int64_t block = 0; block * blocks.length() < range.size; ++block) {
    const at::Tensor buffer = blocks.buffer_for(block);
    copy_out(item.tensor, range.begin + (block * blocks.length()), buffer);
    visit(bytes_of(buffer));
  }
}

/// Returns the checksums of the blocks, joined.
std::string write_item(const File& file, std::int64_t offset, const WriteItem& item, int rank,
                       ProgressLine& progress) {
  std::string checksums;
  const auto write = [&](std::string_view block) {
    checksums += checksum_of(block);
    file.write(std::exchange(offset, offset + kBlockBytes), block);
    progress.advance(std::ssize(block));
  };
  if (item.is_snapshot) {
    for_each_block(bytes_of(item.tensor), write);
  } else {
    // A copy, so that the checksum fits what is written even if another thread changes the tensor.
    const ShardSpec::Range own = item.stored.spec.range(rank);
    for_each_copied_block(item, {own.begin - item.origin, own.size}, write);
  }
  return checksums;
}

}  // namespace

WriteItem whole_item(const at::Tensor& tensor, int rank, const std::string& key) {
  check_storable(tensor, key);
  return {{dtype_of(tensor.scalar_type()), tensor.sizes().vec(), whole_on(rank, tensor.numel())},
          tensor};
}

void add_item(WriteItems& items, const std::string& key, WriteItem item) {
  if (!items.emplace(key, std::move(item)).second) {
    throw UsageError(text("Two tensors would be saved as ", key, ". Rename one."));
  }
}

std::string block_checksums(const WriteItem& item) {
  std::string checksums;
  const auto add = [&](std::string_view block) { checksums += checksum_of(block); };
  if (const std::optional<std::string_view> plain = plain_bytes_of(item.tensor)) {
    for_each_block(*plain, add);
  } else {
    for_each_copied_block(item, {0, item.tensor.numel()}, add);
  }
  return checksums;
}

PartDigest write_part(const Path& path, int rank, const WriteItems& items, ProgressLine& progress) {
  SafetensorsHeader header;
  for (const auto& [key, item] : items) {
    header.tensors[key] = info_for(item.stored, rank);
    // The checksums come last, and will not change the header's length.
    header.metadata[key].resize(checksum_digits(header.tensors[key]), '0');
  }
  header.lay_out();
  const std::int64_t header_bytes = std::ssize(header.print());

  const File file = File::create(path);
  for (const auto& [key, item] : items) {
    header.metadata[key] =
        write_item(file, header_bytes + header.tensors[key].offset, item, rank, progress);
  }
  const std::string printed = header.print();
  file.write(0, printed);
  file.sync();
  return {file.size(), checksum_of(printed)};
}

File open_part(const Path& path, const PartDigest& digest) {
  File file = File::open(path);
  if (file.size() != digest.bytes) {
    throw_damaged(path, text("it has ", file.size(), " bytes instead of ", digest.bytes));
  }
  return file;
}

PartReader::PartReader(const Path& path, int rank, const PartDigest& digest)
    : file_(open_part(path, digest)), rank_(rank) {
  const std::string bytes = SafetensorsHeader::read(file_);
  if (checksum_of(bytes) != digest.checksum) {
    throw_damaged(path, "the checksum of its header is wrong");
  }
  header_ = SafetensorsHeader::parse(file_, bytes);
  header_bytes_ = std::ssize(bytes);
}

std::int64_t PartReader::bytes_under(const std::string& key) const {
  const auto info = header_.tensors.find(key);
  return info == header_.tensors.end() ? 0 : info->second.bytes;
}

void PartReader::read(const std::string& key, const StoredTensor& stored, ShardSpec::Range range,
                      const ElementSink& sink) const {
  const SafetensorsHeader::TensorInfo expected = info_for(stored, rank_);
  const auto info = header_.tensors.find(key);
  const auto checksums = header_.metadata.find(key);
  if (info == header_.tensors.end() || info->second.tag != expected.tag ||
      info->second.shape != expected.shape || info->second.bytes != expected.bytes ||
      checksums == header_.metadata.end() ||
      checksums->second.size() != checksum_digits(expected)) {
    throw_damaged(path(), text("it lacks its piece of ", key, ", which is ", stored.describe()));
  }

  const ShardSpec::Range own = stored.spec.range(rank_);
  const Blocks blocks(stored, own.size);
  const std::int64_t end = std::min(range.begin + range.size - own.begin, own.size);
  for (std::int64_t next = std::max<std::int64_t>(range.begin - own.begin, 0); next < end;) {
    const std::int64_t block = next / blocks.length();
    const at::Tensor buffer = blocks.buffer_for(block);
    const std::int64_t offset = header_bytes_ + info->second.offset + block * kBlockBytes;
    file_.read(offset, {static_cast<char*>(buffer.data_ptr()), buffer.nbytes()});
    if (checksums->second.compare(block * kChecksumDigits, kChecksumDigits,
                                  checksum_of(bytes_of(buffer))) != 0) {
      throw_damaged(path(),
                    text("the checksum of ", key, " is wrong in the block at byte ", offset));
    }
    const std::int64_t skipped = next % blocks.length();
    const std::int64_t count = std::min(buffer.numel() - skipped, end - next);
    if (sink) {
      sink(own.begin + next, buffer.narrow(0, skipped, count));
    }
    next += count;
  }
}

}  // namespace isograd::checkpoint
