#pragma once

// An elastic job's use of LibTorch's stores, in which it keeps its notice for joiners.

#include <condition_variable>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "elastic/launch_log.h"
#include "job/placement.h"
#include "job/store.h"

namespace isograd::elastic {

struct Lookup {
  /// Empty if there is no store, or no notice in it.
  std::string notice;
  /// Set if a store is there but has failed to answer, so that a job may be running.
  bool is_unsure = false;
};

/// Looks once at the placement's rendezvous point. It waits a few seconds at most.
Lookup look_for_notice(const Placement& placement);

/// Does nothing unless the launcher serves the store. Returns false if it does not answer.
bool tell_launcher(const Placement& placement, LaunchEvent event,
                   const std::vector<std::string>& launch_ids);

/// Keeps the job's notice where joiners look for it, from a thread of its own. Thread-safe.
///
/// A file or a launcher's store outlives any rank. Otherwise each host serves a store at the job's
/// port, from whichever of its ranks gets the port. So a joiner may name any host of the job.
class Beacon {
 public:
  explicit Beacon(Placement placement);
  Beacon(const Beacon&) = delete;
  Beacon& operator=(const Beacon&) = delete;
  ~Beacon();

  struct Post {
    std::string notice;
    /// Whether this is the lowest rank of the job, and of its host.
    bool is_first = false;
    bool is_first_on_host = false;
  };
  void publish(Post post);
  /// Until the next `publish`, this takes no port over. A rank that has left may want it again.
  void pause();

 private:
  void run();
  void refresh(const Post& post);

  const Placement placement_;
  /// Empty unless the ranks serve the store.
  std::string serving_address_;
  StorePtr served_;
  std::string published_;
  Deadline check_at_{Milliseconds::zero()};

  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<Post> post_;
  bool was_first_ = false;
  bool is_closing_ = false;
  std::thread thread_;
};

}  // namespace isograd::elastic
