#pragma once

#include <isograd/error.h>

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/descriptor.h"

namespace isograd::checkpoint {

using Path = std::filesystem::path;

/// Changes when a file is written or replaced.
struct FileStamp {
  std::uint64_t inode = 0;
  std::int64_t size = 0;
  std::int64_t modified_seconds = 0;
  std::int64_t modified_nanoseconds = 0;

  bool operator==(const FileStamp&) const = default;
};

/// An open regular file. A failure is an `Error` that names it.
class File {
 public:
  static File open(const Path& path);
  /// The file must not exist.
  static File create(const Path& path);

  [[nodiscard]] const Path& path() const { return path_; }
  [[nodiscard]] std::int64_t size() const;
  [[nodiscard]] FileStamp stamp() const;
  void read(std::int64_t offset, std::span<char> bytes) const;
  [[nodiscard]] std::string read(std::int64_t offset, std::int64_t size) const;
  void write(std::int64_t offset, std::string_view bytes) const;
  /// Returns when the contents would survive a loss of power. The file's name is durable only after
  /// `sync_folder`.
  void sync() const;

 private:
  File(Path path, Descriptor descriptor);

  Path path_;
  Descriptor descriptor_;
};

/// A file's contents are wrong, whereas a plain `Error` may be a fault that passes.
class Damaged : public Error {
 public:
  using Error::Error;
};

/// Throws a `Damaged` that says why the contents of `file` cannot be right.
[[noreturn]] void throw_damaged(const Path& file, std::string_view cause);

/// Whether anything has this name, even a dangling link.
bool is_taken(const Path& path);
/// `number` with leading zeros, as in the name of one file of a series.
std::string five_digits(std::size_t number);
/// "." for a bare name.
Path parent_of(const Path& path);
void sync_folder(const Path& folder);
/// Makes `folder` and its missing parents, durably.
void make_folders(const Path& folder);
/// Atomic, and durable after `sync_folder`.
void move_over(const Path& from, const Path& to);
/// Makes a new file with `contents`, as `File::sync` leaves it.
void write_new_file(const Path& path, std::string_view contents);
/// Does nothing if there is no such file.
void remove_file(const Path& path);
/// Leaves out what it cannot read, since cleaning up must not fail a save.
std::vector<Path> contents_of(const Path& folder);

}  // namespace isograd::checkpoint
