#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <utility>

namespace isograd {

/// Remembers which process made an object. A forked child inherits the object but not its threads,
/// so it must neither use nor destroy it.
class Origin {
 public:
  Origin();
  [[nodiscard]] bool is_this_process() const;

 private:
  std::uint64_t forks_;
};

/// As `make_shared`, but a forked child leaks its copy instead of destroying it.
template <typename T, typename... Arguments>
std::shared_ptr<T> make_process_local(Arguments&&... arguments) {
  return {new T(std::forward<Arguments>(arguments)...), [origin = Origin()](T* object) {
            if (origin.is_this_process()) {
              delete object;
            }
          }};
}

/// While this lives, forked children do not keep the socket open, so its peer sees this process
/// die.
class HiddenFromChildren {
 public:
  explicit HiddenFromChildren(int socket);
  HiddenFromChildren(const HiddenFromChildren&) = delete;
  HiddenFromChildren& operator=(const HiddenFromChildren&) = delete;
  ~HiddenFromChildren();

 private:
  int socket_;
};

/// Runs `action` if the process exits while this lives. Actions run in reverse order of their
/// registration.
class AtExit {
 public:
  explicit AtExit(std::function<void()> action);
  AtExit(const AtExit&) = delete;
  AtExit& operator=(const AtExit&) = delete;
  /// Waits for the action if it is running.
  ~AtExit();

  /// Runs the actions now. Python needs that, since the threads that they stop must end before the
  /// interpreter does.
  static void run_all();

 private:
  std::uint64_t id_;
};

}  // namespace isograd
