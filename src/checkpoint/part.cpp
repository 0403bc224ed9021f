#include "checkpoint/part.h"

#include <ATen/ops/empty.h>
#include <isograd/error.h>

#include <algorithm>

#include "base/text.h"
#include "checkpoint/elements.h"

namespace isograd::checkpoint {
namespace {

/// A part of the format.
constexpr std::int64_t kBlockBytes = std::int64_t{1} << 20;

Header::Slot slot_for(const Stored& stored, int rank) {
  const std::int64_t size = stored.spec.range(rank).size;
  Header::Slot slot{.tag = std::string(stored.dtype->tag),
                    .shape = stored.spec.owners() == 1 ? stored.shape : std::vector{size},
                    .bytes = size * stored.item_bytes()};
  if (slot.tag.empty()) {
    slot.tag = "U8";
    slot.shape.push_back(stored.item_bytes());
  }
  return slot;
}

std::size_t checksum_digits(const Header::Slot& slot) {
  return (slot.bytes + kBlockBytes - 1) / kBlockBytes * kChecksumDigits;
}

/// Memory for one block at a time of a piece with `size` elements.
class Blocks {
 public:
  Blocks(const Stored& stored, std::int64_t size)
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

/// Returns the checksums.
std::string write_piece(const File& file, std::int64_t offset, const Piece& piece, int rank) {
  const ShardSpec::Range own = piece.stored.spec.range(rank);
  const Blocks blocks(piece.stored, own.size);
  std::string checksums;
  for (std::int64_t block = 0; block * blocks.length() < own.size; ++block) {
    const at::Tensor buffer = blocks.buffer_for(block);
    copy_out(piece.tensor, own.begin - piece.origin + block * blocks.length(), buffer);
    checksums += checksum_of(bytes_of(buffer));
    file.write(offset + block * kBlockBytes, bytes_of(buffer));
  }
  return checksums;
}

}  // namespace

Piece whole_piece(const at::Tensor& tensor, int rank, const std::string& key) {
  check_storable(tensor, key);
  return {{dtype_of(tensor.scalar_type()), tensor.sizes().vec(), whole_on(rank, tensor.numel())},
          tensor};
}

void add_piece(Pieces& pieces, const std::string& key, Piece piece) {
  if (!pieces.emplace(key, std::move(piece)).second) {
    throw UsageError(text("Two tensors would be saved as ", key, ". Rename one."));
  }
}

Seal write_part(const Path& path, int rank, const Pieces& pieces) {
  Header header;
  for (const auto& [key, piece] : pieces) {
    header.slots[key] = slot_for(piece.stored, rank);
    // The checksums come last, and will not change the header's length.
    header.metadata[key].resize(checksum_digits(header.slots[key]), '0');
  }
  header.lay_out();
  const std::int64_t header_bytes = std::ssize(header.print());

  const File file = File::create(path);
  for (const auto& [key, piece] : pieces) {
    header.metadata[key] = write_piece(file, header_bytes + header.slots[key].offset, piece, rank);
  }
  const std::string printed = header.print();
  file.write(0, printed);
  file.sync();
  return {file.size(), checksum_of(printed)};
}

File open_part(const Path& path, const Seal& seal) {
  File file = File::open(path);
  if (file.size() != seal.bytes) {
    throw_damaged(path, text("it has ", file.size(), " bytes instead of ", seal.bytes));
  }
  return file;
}

Part::Part(const Path& path, int rank, const Seal& seal)
    : file_(open_part(path, seal)), rank_(rank) {
  const std::string bytes = Header::read(file_);
  if (checksum_of(bytes) != seal.checksum) {
    throw_damaged(path, "the checksum of its header is wrong");
  }
  header_ = Header::parse(file_, bytes);
  header_bytes_ = std::ssize(bytes);
}

std::int64_t Part::bytes_under(const std::string& key) const {
  const auto slot = header_.slots.find(key);
  return slot == header_.slots.end() ? 0 : slot->second.bytes;
}

void Part::read(const std::string& key, const Stored& stored, ShardSpec::Range range,
                const Sink& sink) const {
  const Header::Slot expected = slot_for(stored, rank_);
  const auto slot = header_.slots.find(key);
  const auto checksums = header_.metadata.find(key);
  if (slot == header_.slots.end() || slot->second.tag != expected.tag ||
      slot->second.shape != expected.shape || slot->second.bytes != expected.bytes ||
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
    const std::int64_t offset = header_bytes_ + slot->second.offset + block * kBlockBytes;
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
