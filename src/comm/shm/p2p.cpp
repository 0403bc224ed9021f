// Each sender has one ring per receiver, through which envelopes and data stream. A receiver reads
// a ring when it waits for that sender, and keeps the messages that nobody has asked for yet.

#include <isograd/error.h>

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <list>
#include <thread>

#include "base/text.h"
#include "comm/shm/shm.h"
#include "job/job.h"
#include "job/wait.h"
#include "trace/span.h"

namespace isograd {
namespace {

struct Pending {
  Transfer transfer;
  Deadline deadline;
  /// Bytes written, with the envelope.
  std::size_t sent = 0;
};

/// A message whose envelope has been read.
struct Arrival {
  int sender = 0;
  MessageHeader envelope;
  std::size_t bytes = 0;
  std::size_t received = 0;
  /// Holds the data unless a receive was waiting for it.
  std::vector<std::byte> early;
  std::optional<Pending> receive;
};

struct Route {
  std::deque<Pending> sends;
  std::byte* out_ring = nullptr;
  Mapping in_ring;
  /// The message that the incoming ring is in the middle of.
  Arrival* arriving = nullptr;
};

bool matches(const Transfer& receive, int sender, const MessageHeader& envelope) {
  return receive.tag == envelope.tag && (receive.peer == kAnyRank || receive.peer == sender);
}

std::byte* bytes_of(const Transfer& transfer) {
  return static_cast<std::byte*>(transfer.data.data_ptr());
}

class ShmP2PTransport final : public P2PTransport {
 public:
  explicit ShmP2PTransport(std::shared_ptr<ShmSegment> segment)
      : segment_(std::move(segment)),
        info_(segment_->info()),
        ring_bytes_(2 * segment_->chunk_bytes()),
        routes_(info_.size()) {}

  ~ShmP2PTransport() override {
    {
      const std::scoped_lock lock(mutex_);
      closing_ = true;
    }
    wanted_.notify_all();
    if (thread_.joinable()) {
      segment_->host().wake(info_.members[info_.rank]);
      thread_.join();
    }
    fail_all(std::make_exception_ptr(UsageError("The group was destroyed during the call.")));
  }

  [[nodiscard]] bool buffers() const override { return true; }

  void start(Transfer transfer) override {
    post(std::move(transfer));
    advance();
    const std::scoped_lock lock(mutex_);
    if (pending_ > 0) {
      if (!thread_.joinable()) {
        thread_ = std::thread([this] { serve(); });
      }
      wanted_.notify_all();
    }
  }

  void drive(Transfer transfer, const std::function<void()>& while_idle) override {
    auto done = std::make_shared<std::atomic<bool>>(false);
    transfer.finish = [done, finish = std::move(transfer.finish)](int peer, auto error) {
      finish(peer, std::move(error));
      *done = true;
    };
    post(std::move(transfer));
    work_until([&] { return done->load(); }, while_idle);
  }

 private:
  struct Finished {
    Transfer transfer;
    int peer;
  };

  void serve() {
    Wait::mark_background_thread();
    while (true) {
      {
        std::unique_lock lock(mutex_);
        wanted_.wait(lock, [&] { return closing_ || pending_ > 0; });
      }
      if (closing_) {
        return;
      }
      work_until([&] { return closing_ || pending_ == 0; }, [] {});
    }
  }

  template <typename Done>
  void work_until(Done done, const std::function<void()>& while_idle) {
    const auto moved = [&] { return advance() || done(); };
    while (!done()) {
      if (moved()) {
        continue;
      }
      const Span span(Activity::Wait, "wait");
      if (segment_->host().spin(moved)) {
        continue;
      }
      while (!segment_->host().sleep(moved)) {
        guarded([&] { check_peers(); });
        while_idle();
      }
    }
  }

  /// Runs `action` under the lock. Then it finishes what is complete or, on an error, everything.
  template <typename Action>
  void guarded(Action action) {
    std::vector<Finished> finished;
    std::exception_ptr error;
    {
      const std::scoped_lock lock(mutex_);
      try {
        info_.job->status().check();
        action();
      } catch (const std::exception& cause) {
        error = fail_job(cause);
      }
      finished.swap(finished_);
      pending_ -= finished.size();
    }
    for (Finished& entry : finished) {
      entry.transfer.finish(entry.peer, nullptr);
    }
    if (error) {
      fail_all(error);
    }
    if (error || !finished.empty()) {
      segment_->host().wake(info_.members[info_.rank]);  // Another thread may be waiting for these.
    }
  }

  /// Returns the job's failure. Even a local error is fatal, since it leaves a message half moved.
  [[nodiscard]] std::exception_ptr fail_job(const std::exception& cause) const {
    return info_.job->give_up(
        Fault::Peer, text("Rank ", info_.job->rank(), " could not move a message: ", cause.what()));
  }

  void fail_all(const std::exception_ptr& error) {
    std::vector<Transfer> failed;
    {
      const std::scoped_lock lock(mutex_);
      for_each_pending([&](Pending& pending) { failed.push_back(std::move(pending.transfer)); });
      for (Route& route : routes_) {
        route.sends.clear();
        route.arriving = nullptr;
      }
      receives_.clear();
      arrivals_.clear();
      pending_ -= failed.size();
    }
    for (Transfer& transfer : failed) {
      transfer.finish(transfer.peer, error);
    }
  }

  template <typename Visit>
  void for_each_pending(Visit visit) {
    for (Route& route : routes_) {
      std::ranges::for_each(route.sends, visit);
    }
    std::ranges::for_each(receives_, visit);
    for (Arrival& arrival : arrivals_) {
      if (arrival.receive) {
        visit(*arrival.receive);
      }
    }
  }

  void post(Transfer transfer) {
    const std::scoped_lock lock(mutex_);
    ++pending_;
    Pending pending{std::move(transfer), Deadline(info_.timeout)};
    if (pending.transfer.direction == Transfer::Direction::Send) {
      routes_[pending.transfer.peer].sends.push_back(std::move(pending));
    } else {
      receives_.push_back(std::move(pending));
      unclaimed_ = true;
    }
  }

  /// Does all that needs no waiting, and says whether anything moved.
  bool advance() {
    bool moved = false;
    guarded([&] { moved = advance_locked(); });
    return moved;
  }

  bool advance_locked() {
    if (std::exchange(unclaimed_, false)) {
      for (auto arrival = arrivals_.begin(); arrival != arrivals_.end();) {
        Arrival& current = *arrival++;
        claim(current);
        deliver_if_whole(current);
      }
    }
    bool moved = false;
    bool stalled = false;
    for (int peer = 0; peer < info_.size(); ++peer) {
      moved |= push(peer);
      stalled |= !routes_[peer].sends.empty();
    }
    for (int peer = 0; peer < info_.size(); ++peer) {
      // A stalled sender reads everything, so that ranks that all send first cannot deadlock.
      while ((stalled || is_awaited(peer)) && pull(peer)) {
        moved = true;
      }
    }
    return moved;
  }

  bool is_awaited(int peer) {
    const Arrival* arriving = routes_[peer].arriving;
    return (arriving != nullptr && arriving->receive) ||
           std::ranges::any_of(receives_, [&](const Pending& pending) {
             return pending.transfer.peer == peer || pending.transfer.peer == kAnyRank;
           });
  }

  /// Limits a copy to the end of the ring, and to a piece that the other side can start on.
  [[nodiscard]] std::size_t run_length(std::uint64_t position, std::size_t wanted) const {
    return std::min({wanted, ring_bytes_ - (position % ring_bytes_), ring_bytes_ / 8});
  }

  bool push(int peer) {
    Route& route = routes_[peer];
    ShmSegment::Lane& lane = segment_->lane(info_.rank, peer);
    if (route.sends.empty()) {
      return false;
    }
    if (route.out_ring == nullptr) {
      const Mapping& ring = segment_->allocate(ring_bytes_);
      route.out_ring = ring.data();
      lane.ring = ring.extent();
    }
    const std::uint64_t before = lane.written.load();
    // One ring's worth at most, so that an asynchronous send returns soon.
    const std::uint64_t limit = segment_->lane(peer, info_.rank).consumed.load() + ring_bytes_;
    for (std::uint64_t written = before; !route.sends.empty() && written < limit;) {
      Pending& send = route.sends.front();
      const MessageHeader envelope = MessageHeader::of(send.transfer);
      const std::size_t total = sizeof envelope + send.transfer.data.nbytes();
      const bool in_envelope = send.sent < sizeof envelope;
      const std::byte* from = in_envelope
                                  ? reinterpret_cast<const std::byte*>(&envelope) + send.sent
                                  : bytes_of(send.transfer) + (send.sent - sizeof envelope);
      const std::size_t left = (in_envelope ? sizeof envelope : total) - send.sent;
      const std::size_t length = run_length(written, std::min<std::size_t>(left, limit - written));
      std::memcpy(route.out_ring + (written % ring_bytes_), from, length);
      written += length;
      send.sent += length;
      lane.written.store(written);
      if (!in_envelope || written == limit || send.sent == total) {
        segment_->host().wake(info_.members[peer]);
      }
      if (send.sent == total) {
        finished_.push_back({std::move(send.transfer), peer});
        route.sends.pop_front();
      }
    }
    return lane.written.load() != before;
  }

  /// Reads an envelope or some data from `peer`'s ring, if there is any.
  bool pull(int peer) {
    Route& route = routes_[peer];
    const ShmSegment::Lane& lane = segment_->lane(peer, info_.rank);
    const std::uint64_t available = lane.written.load() - segment_->lane(info_.rank, peer).consumed;
    if (available < (route.arriving == nullptr ? sizeof(MessageHeader) : 1)) {
      return false;
    }
    if (!route.in_ring) {
      route.in_ring = segment_->host().map(info_.members[peer], lane.ring);
    }
    if (route.arriving == nullptr) {
      Arrival& arrival = arrivals_.emplace_back();
      route.arriving = &arrival;
      arrival.sender = peer;
      read(peer, reinterpret_cast<std::byte*>(&arrival.envelope), sizeof(MessageHeader));
      arrival.bytes = arrival.envelope.count *
                      c10::elementSize(static_cast<at::ScalarType>(arrival.envelope.dtype));
      claim(arrival);
      arrival.early.resize(arrival.receive ? 0 : arrival.bytes);
    } else {
      Arrival& arrival = *route.arriving;
      const std::size_t length = std::min<std::size_t>(available, arrival.bytes - arrival.received);
      std::byte* data =
          arrival.early.empty() ? bytes_of(arrival.receive->transfer) : arrival.early.data();
      read(peer, data + arrival.received, length);
      arrival.received += length;
    }
    if (route.arriving->received == route.arriving->bytes) {
      deliver_if_whole(*std::exchange(route.arriving, nullptr));
    }
    return true;
  }

  void read(int peer, std::byte* to, std::size_t bytes) {
    std::atomic<std::uint64_t>& consumed = segment_->lane(info_.rank, peer).consumed;
    for (std::size_t done = 0; done < bytes;) {
      const std::size_t length = run_length(consumed, bytes - done);
      std::memcpy(to + done, routes_[peer].in_ring.data() + (consumed % ring_bytes_), length);
      done += length;
      consumed += length;
    }
    segment_->host().wake(info_.members[peer]);
  }

  /// Gives `arrival` the first receive that matches it.
  void claim(Arrival& arrival) {
    const auto receive = std::ranges::find_if(receives_, [&](const Pending& pending) {
      return matches(pending.transfer, arrival.sender, arrival.envelope);
    });
    if (!arrival.receive && receive != receives_.end()) {
      arrival.envelope.check(receive->transfer, arrival.sender, info_);
      arrival.receive = std::move(*receive);
      arrival.receive->transfer.peer = arrival.sender;
      receives_.erase(receive);
    }
  }

  void deliver_if_whole(Arrival& arrival) {
    if (arrival.receive && arrival.received == arrival.bytes) {
      std::ranges::copy(arrival.early, bytes_of(arrival.receive->transfer));
      finished_.push_back({std::move(arrival.receive->transfer), arrival.sender});
      arrivals_.remove_if([&](const Arrival& other) { return &other == &arrival; });
    }
  }

  /// Fails the job if a transfer is overdue or its peer has gone.
  void check_peers() {
    std::vector<bool> gone(info_.size());
    for (int peer = 0; peer < info_.size(); ++peer) {
      gone[peer] = peer == info_.rank || segment_->has_gone(peer);
    }
    // A rank may write its last message and go at once.
    if (advance_locked()) {
      return;
    }
    const bool all_gone = std::find(gone.begin(), gone.end(), false) == gone.end();
    for_each_pending([&](const Pending& pending) {
      const int peer = pending.transfer.peer;
      if (peer == kAnyRank ? all_gone : gone[peer]) {
        const int missing = peer == kAnyRank ? (info_.rank + 1) % info_.size() : peer;
        info_.job->fail_without(info_.members[missing], pending.transfer.name(info_));
      }
      if (pending.deadline.passed()) {
        fail_overdue(info_, pending.transfer);
      }
    });
  }

  const std::shared_ptr<ShmSegment> segment_;
  const GroupInfo& info_;
  const std::size_t ring_bytes_;
  std::mutex mutex_;
  std::condition_variable wanted_;
  std::vector<Route> routes_;
  std::list<Pending> receives_;
  std::list<Arrival> arrivals_;
  /// Whether a new receive may match an earlier arrival.
  bool unclaimed_ = false;
  std::vector<Finished> finished_;
  /// These two change under the lock, and are read without it.
  std::atomic<std::size_t> pending_{0};
  std::atomic<bool> closing_{false};
  std::thread thread_;
};

}  // namespace

std::unique_ptr<P2PTransport> make_shm_p2p(std::shared_ptr<ShmSegment> segment) {
  return std::make_unique<ShmP2PTransport>(std::move(segment));
}

}  // namespace isograd
