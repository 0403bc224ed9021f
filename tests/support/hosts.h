#pragma once

#include <cstdint>
#include <string>

namespace isograd::testing {

/// Runs a shell script without its error messages, and returns whether it has succeeded.
bool run_quietly(const std::string& script);
/// Moves a process that has one thread to a network namespace that the test has made.
void enter_namespace(const std::string& name);

/// Two network namespaces, 10.0.0.1 and 10.0.0.2, joined to each other and to nothing else.
class Hosts {
 public:
  Hosts();
  Hosts(const Hosts&) = delete;
  Hosts& operator=(const Hosts&) = delete;
  ~Hosts();

  /// Whether they could be made.
  [[nodiscard]] bool exist() const { return exist_; }
  /// Moves a process that has one thread to host 0 or 1.
  void enter(int host) const;

  /// These are for a process on one of them. After `cut`, packets vanish in both directions.
  static void cut();
  /// In both directions.
  static std::int64_t bytes_between();

 private:
  std::string name_;
  bool exist_ = false;
};

}  // namespace isograd::testing
