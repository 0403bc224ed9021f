#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

namespace isograd::elastic {

/// Lets the processes of a host learn of each other's deaths at once. Thread-safe.
///
/// The kernel closes a dead process's sockets only after it has freed its memory, which takes the
/// longer the larger the model. It releases the process's robust mutexes before that. So each
/// process holds one in shared memory, and a neighbour waits for it.
class Lifeline {
 public:
  /// Equal only for the same lifeline. The default names none.
  struct Name {
    int segment = -1;
    std::string token;

    bool operator==(const Name&) const = default;
  };

  Lifeline();
  Lifeline(const Lifeline&) = delete;
  Lifeline& operator=(const Lifeline&) = delete;
  /// This is no death to a watcher.
  ~Lifeline();

  [[nodiscard]] const Name& name() const { return name_; }
  /// Replaces the watched lifeline. `on_death` runs at most once, on the lifeline's thread. It
  /// never runs for a process of another user or container.
  void watch(const Name& other, std::function<void()> on_death);

 private:
  struct Shared;

  /// Null if `name` is out of this process's reach.
  static std::shared_ptr<Shared> attach(const Name& name);
  void run();

  Name name_;
  std::shared_ptr<Shared> own_;

  std::mutex mutex_;
  std::condition_variable changed_;
  Name watched_name_;
  std::shared_ptr<Shared> watched_;
  std::function<void()> on_death_;
  bool is_held_ = false;
  bool is_closing_ = false;
  std::thread thread_;
};

}  // namespace isograd::elastic
