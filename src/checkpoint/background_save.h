#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "base/process.h"
#include "checkpoint/files.h"

namespace isograd::checkpoint {

/// The thread that writes one checkpoint, and its outcome. The process keeps its latest one, and
/// waits for it at exit. Thread-safe.
class BackgroundSave {
 public:
  /// Runs `write` on a new thread. It is destroyed on the first thread that waits for it.
  static std::shared_ptr<BackgroundSave> start(Path path, std::function<void()> write);
  /// A save that has ended at once: with `error`, or well if that is null. The process does not
  /// keep it, so only its `wait` tells of the error.
  static std::shared_ptr<BackgroundSave> ended(const std::exception_ptr& error);
  /// Waits for this process's latest save, if there is one, and does not throw its error.
  static void await_latest();
  /// As `await_latest`. Returns a sentence about its failure, unless the program has heard of it.
  static std::optional<std::string> take_latest_failure();

  BackgroundSave(Path path, std::function<void()> write);
  BackgroundSave(const BackgroundSave&) = delete;
  BackgroundSave& operator=(const BackgroundSave&) = delete;
  ~BackgroundSave();

  [[nodiscard]] bool done() const;
  /// Blocks until `done`, and throws the save's error.
  void wait();
  /// Returns a save that has taken the place of one that a `PeerError` has ended, or null.
  using Retry = std::function<std::shared_ptr<BackgroundSave>(const BackgroundSave& failed)>;
  /// `wait` then waits for those saves too. Call it before any `wait`.
  void set_retry(Retry retry) { retry_ = std::move(retry); }

 private:
  static std::shared_ptr<BackgroundSave> latest();
  /// Blocks until `done`, or until the user interrupts.
  void settle();
  void join();
  std::optional<std::string> take_failure();
  /// Blocks until `done`, and warns of a failure that the program has not heard of.
  void close();

  const Origin origin_;
  const Path path_;
  std::function<void()> write_;
  Retry retry_;
  std::shared_future<void> outcome_;
  std::thread thread_;
  std::once_flag joined_;
  std::atomic<bool> is_reported_{false};
  std::optional<AtExit> at_exit_;
};

}  // namespace isograd::checkpoint
