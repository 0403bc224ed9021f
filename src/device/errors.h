#pragma once

#include <c10/util/Exception.h>

#include <exception>

namespace isograd {

/// The error's message without LibTorch's stack trace, which would mean little on another rank.
inline const char* message_of(const std::exception& error) {
  const auto* torchs = dynamic_cast<const c10::Error*>(&error);
  return torchs != nullptr ? torchs->what_without_backtrace() : error.what();
}

}  // namespace isograd
