#pragma once

// LibTorch contains Gloo's code but may not ship its headers. ProcessGroupGloo.hpp holds Gloo's
// types only by pointer, so these declarations stand in for them where they are absent. Nothing may
// call the inline functions of that header that use these types, such as setTimeout.

#include <chrono>
#include <string>
#include <vector>

// NOLINTBEGIN(readability-identifier-naming)
namespace gloo {

class Context {
 public:
  void setTimeout(std::chrono::milliseconds timeout);
};

namespace transport {
class Device;
class UnboundBuffer;
}  // namespace transport

namespace rendezvous {
class Store {
 public:
  virtual ~Store();
  virtual void set(const std::string& key, const std::vector<char>& value) = 0;
  virtual std::vector<char> get(const std::string& key) = 0;
  virtual void wait(const std::vector<std::string>& keys) = 0;
  virtual void wait(const std::vector<std::string>& keys,
                    const std::chrono::milliseconds& timeout) = 0;
};
}  // namespace rendezvous

}  // namespace gloo
// NOLINTEND(readability-identifier-naming)
