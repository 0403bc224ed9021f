#include "checkpoint/files.h"

#include <fcntl.h>
#include <isograd/error.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <iomanip>

#include "base/text.h"

namespace isograd::checkpoint {
namespace {

[[noreturn]] void fail_to(const char* verb, const Path& path) {
  const int cause = errno;
  const std::string action = text(verb, " ", path);
  errno = cause;
  throw_system_error(action);
}

struct stat status_of(const Descriptor& descriptor, const Path& path) {
  struct stat status{};
  if (::fstat(descriptor.get(), &status) != 0) {
    fail_to("inspect", path);
  }
  return status;
}

}  // namespace

File::File(Path path, Descriptor descriptor)
    : path_(std::move(path)), descriptor_(std::move(descriptor)) {}

File File::open(const Path& path) {
  // Opening a pipe would otherwise wait for a writer.
  Descriptor descriptor(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!descriptor) {
    fail_to("open", path);
  }
  if (!S_ISREG(status_of(descriptor, path).st_mode)) {
    throw Error(text("Could not read ", path, ": it is not a regular file."));
  }
  return {path, std::move(descriptor)};
}

File File::create(const Path& path) {
  Descriptor descriptor(::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!descriptor) {
    fail_to("create", path);
  }
  return {path, std::move(descriptor)};
}

std::int64_t File::size() const {
  return status_of(descriptor_, path_).st_size;
}

FileStamp File::stamp() const {
  const struct stat status = status_of(descriptor_, path_);
  return {status.st_ino, status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
}

void File::read(std::int64_t offset, std::span<char> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = ::pread(descriptor_.get(), bytes.data(), bytes.size(), offset);
    if (count > 0) {
      bytes = bytes.subspan(count);
      offset += count;
    } else if (count == 0) {
      throw_damaged(path_, "it ends too early");
    } else if (errno != EINTR) {
      fail_to("read", path_);
    }
  }
}

std::string File::read(std::int64_t offset, std::int64_t size) const {
  std::string bytes(size, '\0');
  read(offset, bytes);
  return bytes;
}

void File::write(std::int64_t offset, std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = ::pwrite(descriptor_.get(), bytes.data(), bytes.size(), offset);
    if (count >= 0) {
      bytes.remove_prefix(count);
      offset += count;
    } else if (errno != EINTR) {
      fail_to("write", path_);
    }
  }
}

void File::sync() const {
  if (::fsync(descriptor_.get()) != 0) {
    fail_to("write", path_);
  }
}

void throw_damaged(const Path& file, std::string_view cause) {
  throw Damaged(text(file, " is damaged: ", cause, ". Use another copy or an earlier checkpoint."));
}

bool is_taken(const Path& path) {
  struct stat status{};
  if (::lstat(path.c_str(), &status) == 0) {
    return true;
  }
  if (errno != ENOENT && errno != ENOTDIR) {
    fail_to("inspect", path);
  }
  return false;
}

std::string five_digits(std::size_t number) {
  return text(std::setfill('0'), std::setw(5), number);
}

Path parent_of(const Path& path) {
  return path.has_parent_path() ? path.parent_path() : ".";
}

void sync_folder(const Path& folder) {
  const Descriptor descriptor(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // Some network file systems have nothing to flush for a folder, and say so with EINVAL.
  if (!descriptor || (::fsync(descriptor.get()) != 0 && errno != EINVAL)) {
    fail_to("flush the folder", folder);
  }
}

void make_folders(const Path& folder) {
  Path made;
  for (const Path& name : folder) {
    made /= name;
    if (is_taken(made)) {
      continue;
    }
    if (::mkdir(made.c_str(), 0777) != 0 && errno != EEXIST) {
      fail_to("make the folder", made);
    }
    sync_folder(parent_of(made));
  }
}

void move_over(const Path& from, const Path& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0) {
    fail_to("publish", to);
  }
}

void write_new_file(const Path& path, std::string_view contents) {
  const File file = File::create(path);
  file.write(0, contents);
  file.sync();
}

void remove_file(const Path& path) {
  if (::unlink(path.c_str()) != 0 && errno != ENOENT) {
    fail_to("remove", path);
  }
}

std::vector<Path> contents_of(const Path& folder) {
  std::vector<Path> contents;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error); !error && entry != end(entry);
       entry.increment(error)) {
    contents.push_back(entry->path());
  }
  return contents;
}

}  // namespace isograd::checkpoint
