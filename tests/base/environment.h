#pragma once

#include <unistd.h>

#include <map>
#include <string>
#include <vector>

namespace isograd::testing {

using Variables = std::map<std::string, std::string>;

/// Replaces the whole environment while it lives. For a process with one thread.
class ScopedEnvironment {
 public:
  explicit ScopedEnvironment(const Variables& variables) {
    for (const auto& [name, value] : variables) {
      entries_.push_back(name + "=" + value);
    }
    for (std::string& entry : entries_) {
      pointers_.push_back(entry.data());
    }
    pointers_.push_back(nullptr);
    environ = pointers_.data();
  }
  ScopedEnvironment(const ScopedEnvironment&) = delete;
  ScopedEnvironment& operator=(const ScopedEnvironment&) = delete;
  ~ScopedEnvironment() { environ = saved_; }

 private:
  char** saved_ = environ;
  std::vector<std::string> entries_;
  std::vector<char*> pointers_;
};

}  // namespace isograd::testing
