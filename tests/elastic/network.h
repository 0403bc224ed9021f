#pragma once

#include <string>

namespace isograd::testing {

/// Three network namespaces, 10.0.0.1 to 10.0.0.3, on a switch that is joined to nothing else.
class Network {
 public:
  static constexpr int kHosts = 3;

  Network();
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;
  ~Network();

  [[nodiscard]] bool exists() const { return exists_; }
  /// Moves a process that has one thread to a host.
  void enter(int host) const;
  /// While a host is cut off, its packets vanish in both directions.
  void cut_off(int host, bool is_cut) const;

 private:
  std::string name_;
  bool exists_ = false;
};

}  // namespace isograd::testing
