#pragma once

#include <string_view>
#include <utility>

namespace isograd {

/// Throws an `Error` that says what failed and gives the text of `errno`.
[[noreturn]] void throw_system_error(std::string_view action);

/// Throws an `Error` unless this process can open `count` more files for `purpose`. The libraries
/// that open sockets hang or abort if they cannot.
void require_descriptors(int count, std::string_view purpose);

/// Owns a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  /// Takes `fd`, which may be negative for "none".
  explicit Descriptor(int fd) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(other.release()) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor();

  [[nodiscard]] int get() const { return fd_; }
  [[nodiscard]] int release() { return std::exchange(fd_, -1); }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

}  // namespace isograd
