#pragma once

// An elastic job's use of LibTorch's stores, in which it keeps its notice for joiners.

#include <condition_variable>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "base/hidden_socket.h"
#include "elastic/launch_log.h"
#include "elastic/port_claim.h"
#include "job/placement.h"
#include "job/store.h"

namespace isograd::elastic {

struct Lookup {
  /// Empty if there is no store, or no notice in it.
  std::string notice;
  /// Set if a store is there but has failed to answer, so that a job may be running.
  bool is_unsure = false;
};

/// Null unless the job's own ranks serve its store.
const TcpRendezvous* served_by_ranks(const Placement& placement);

/// Empty if there is none.
std::string notice_in(const BoundedStore& store);
/// Looks once at the placement's rendezvous point. It waits a few seconds at most.
Lookup look_for_notice(const Placement& placement);

/// Does nothing unless the launcher serves the store. Returns false if it does not answer.
bool tell_launcher(const Placement& placement, LaunchEvent event,
                   const std::vector<std::string>& launch_ids);

/// Keeps the job's notice where joiners look for it, from a thread of its own. Thread-safe.
///
/// A file or a launcher's store outlives any rank. Otherwise each host serves a store at the job's
/// port, from whichever of its ranks gets the port. So a joiner may name any host of the job.
///
/// A rank that has said goodbye may need the port for its next job. So the beacon rests from each
/// departure until the job begins a step without that rank, and only its `PortClaim` stays.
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
  /// Frees the port, and rests until `resume` gets so many `departures`. It never waits long.
  void withdraw(std::size_t departures);
  void resume(std::size_t departures);

 private:
  [[nodiscard]] bool is_resting() const { return is_closing_ || departures_ > outlived_; }

  // These belong to the beacon's thread, and run without the lock. A store's call may take seconds.
  void run();
  /// Returns false if the port has been taken by a process outside the job.
  bool serve(const std::string& notice);
  void open_store();
  void close_store();
  /// Writes to a store that another process serves, or to the file.
  void post_elsewhere(const Post& post);

  const Placement placement_;
  /// These two are empty unless the ranks serve the store.
  std::string serving_address_;
  std::optional<PortClaim> claim_;
  StorePtr served_;
  std::optional<HiddenFromChildren> hidden_;
  /// What this process has last written to the store that it serves, or to one that outlives it.
  std::string published_;
  Deadline check_at_{Milliseconds::zero()};

  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<Post> post_;
  std::size_t departures_ = 0;
  std::size_t outlived_ = 0;
  /// A second descriptor of the store's socket. Shutting it down frees the port, even if the store
  /// is busy or a child has been forked meanwhile.
  std::optional<HiddenSocket> listener_;
  bool is_closing_ = false;
  std::thread thread_;
};

}  // namespace isograd::elastic
