// Each sender has one ring per receiver, through which headers and data stream. A receiver reads
// a ring when it waits for that sender, and keeps the messages that nobody has asked for yet.

#include <isograd/error.h>

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <list>
#include <new>
#include <thread>

#include "base/text.h"
#include "base/threads.h"
#include "comm/shm/shm.h"
#include "job/job.h"
#include "job/wait.h"
#include "trace/span.h"

namespace isograd {
namespace {

struct QueuedTransfer {
  Transfer transfer;
  Deadline deadline;
  /// How many bytes of the header and the data have been written.
  std::size_t sent = 0;
};

/// A message whose header has been read.
struct IncomingMessage {
  int sender = 0;
  MessageHeader header;
  std::size_t bytes = 0;
  std::size_t received = 0;
  /// Buffers the data if no receive was waiting for it.
  std::vector<std::byte> early;
  std::optional<QueuedTransfer> receive;
};

struct PeerQueues {
  std::deque<QueuedTransfer> sends;
  std::byte* out_ring = nullptr;
  Mapping in_ring;
  /// The message that the incoming ring is in the middle of.
  IncomingMessage* arriving = nullptr;
};

bool matches(const Transfer& receive, int sender, const MessageHeader& header) {
  return receive.tag == header.tag && (receive.peer == kAnyRank || receive.peer == sender);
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
        peers_(info_.size()) {}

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
        thread_ = start_thread([this] { serve(); });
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
      for_each_pending(
          [&](QueuedTransfer& pending) { failed.push_back(std::move(pending.transfer)); });
      for (PeerQueues& queues : peers_) {
        queues.sends.clear();
        queues.arriving = nullptr;
      }
      receives_.clear();
      incoming_.clear();
      pending_ -= failed.size();
    }
    for (Transfer& transfer : failed) {
      transfer.finish(transfer.peer, error);
    }
  }

  template <typename Visit>
  void for_each_pending(Visit visit) {
    for (PeerQueues& queues : peers_) {
      std::ranges::for_each(queues.sends, visit);
    }
    std::ranges::for_each(receives_, visit);
    for (IncomingMessage& message : incoming_) {
      if (message.receive) {
        visit(*message.receive);
      }
    }
  }

  void post(Transfer transfer) {
    const std::scoped_lock lock(mutex_);
    ++pending_;
    QueuedTransfer pending{std::move(transfer), Deadline(info_.timeout.get())};
    if (pending.transfer.direction == Transfer::Direction::Send) {
      peers_[pending.transfer.peer].sends.push_back(std::move(pending));
    } else {
      receives_.push_back(std::move(pending));
      has_new_receive_ = true;
    }
  }

  /// Does all that needs no waiting, and says whether anything moved.
  bool advance() {
    bool moved = false;
    guarded([&] { moved = advance_locked(); });
    return moved;
  }

  bool advance_locked() {
    if (std::exchange(has_new_receive_, false)) {
      for (auto message = incoming_.begin(); message != incoming_.end();) {
        IncomingMessage& current = *message++;
        match_receive(current);
        deliver_if_whole(current);
      }
    }
    bool moved = false;
    bool stalled = false;
    for (int peer = 0; peer < info_.size(); ++peer) {
      moved |= push(peer);
      stalled |= !peers_[peer].sends.empty();
    }
    for (int peer = 0; peer < info_.size(); ++peer) {
      // While a send waits for room, every incoming ring is read. Otherwise ranks that all send
      // before they receive would deadlock.
      while ((stalled || is_awaited(peer)) && pull(peer)) {
        moved = true;
      }
    }
    return moved;
  }

  bool is_awaited(int peer) {
    const IncomingMessage* arriving = peers_[peer].arriving;
    return (arriving != nullptr && arriving->receive) ||
           std::ranges::any_of(receives_, [&](const QueuedTransfer& pending) {
             return pending.transfer.peer == peer || pending.transfer.peer == kAnyRank;
           });
  }

  /// Limits a copy to the end of the ring, and to an eighth of the ring so that the other side can
  /// start early.
  [[nodiscard]] std::size_t copy_length(std::uint64_t position, std::size_t wanted) const {
    return std::min({wanted, ring_bytes_ - (position % ring_bytes_), ring_bytes_ / 8});
  }

  bool push(int peer) {
    PeerQueues& queues = peers_[peer];
    ShmSegment::RingState& ring_state = segment_->ring_state(info_.rank, peer);
    if (queues.sends.empty()) {
      return false;
    }
    if (queues.out_ring == nullptr) {
      const Mapping& ring = segment_->allocate(ring_bytes_);
      queues.out_ring = ring.data();
      ring_state.ring = ring.extent();
    }
    const std::uint64_t before = ring_state.written.load();
    // One ring's worth at most, so that an asynchronous send returns soon.
    const std::uint64_t limit =
        segment_->ring_state(peer, info_.rank).consumed.load() + ring_bytes_;
    for (std::uint64_t written = before; !queues.sends.empty() && written < limit;) {
      QueuedTransfer& send = queues.sends.front();
      const MessageHeader header = MessageHeader::of(send.transfer);
      const std::size_t total = sizeof header + send.transfer.data.nbytes();
      const bool in_header = send.sent < sizeof header;
      const std::byte* from = in_header ? reinterpret_cast<const std::byte*>(&header) + send.sent
                                        : bytes_of(send.transfer) + (send.sent - sizeof header);
      const std::size_t left = (in_header ? sizeof header : total) - send.sent;
      const std::size_t length = copy_length(written, std::min<std::size_t>(left, limit - written));
      std::memcpy(queues.out_ring + (written % ring_bytes_), from, length);
      written += length;
      send.sent += length;
      ring_state.written.store(written);
      if (!in_header || written == limit || send.sent == total) {
        segment_->host().wake(info_.members[peer]);
      }
      if (send.sent == total) {
        finished_.push_back({std::move(send.transfer), peer});
        queues.sends.pop_front();
      }
    }
    return ring_state.written.load() != before;
  }

  /// Reads an header or some data from `peer`'s ring, if there is any.
  bool pull(int peer) {
    PeerQueues& queues = peers_[peer];
    const ShmSegment::RingState& ring_state = segment_->ring_state(peer, info_.rank);
    const std::uint64_t available =
        ring_state.written.load() - segment_->ring_state(info_.rank, peer).consumed;
    if (available < (queues.arriving == nullptr ? sizeof(MessageHeader) : 1)) {
      return false;
    }
    if (!queues.in_ring) {
      queues.in_ring = segment_->host().map(info_.members[peer], ring_state.ring);
    }
    if (queues.arriving == nullptr) {
      IncomingMessage& message = incoming_.emplace_back();
      queues.arriving = &message;
      message.sender = peer;
      read(peer, reinterpret_cast<std::byte*>(&message.header), sizeof(MessageHeader));
      message.bytes = message.header.count *
                      c10::elementSize(static_cast<at::ScalarType>(message.header.dtype));
      match_receive(message);
    } else {
      IncomingMessage& message = *queues.arriving;
      if (!message.receive && !make_room_for(message)) {
        return false;
      }
      const std::size_t length = std::min<std::size_t>(available, message.bytes - message.received);
      std::byte* data =
          message.early.empty() ? bytes_of(message.receive->transfer) : message.early.data();
      read(peer, data + message.received, length);
      message.received += length;
    }
    if (queues.arriving->received == queues.arriving->bytes) {
      deliver_if_whole(*std::exchange(queues.arriving, nullptr));
    }
    return true;
  }

  /// Gives a buffer to a message that has no receive yet. If there is no memory for one, the
  /// message stays in the ring until its receive comes, unless a receive waits for a later message.
  bool make_room_for(IncomingMessage& message) {
    try {
      message.early.resize(message.bytes);
    } catch (const std::bad_alloc&) {
      if (is_awaited(message.sender)) {
        throw;
      }
    }
    return !message.early.empty();
  }

  void read(int peer, std::byte* to, std::size_t bytes) {
    std::atomic<std::uint64_t>& consumed = segment_->ring_state(info_.rank, peer).consumed;
    for (std::size_t done = 0; done < bytes;) {
      const std::size_t length = copy_length(consumed, bytes - done);
      std::memcpy(to + done, peers_[peer].in_ring.data() + (consumed % ring_bytes_), length);
      done += length;
      consumed += length;
    }
    segment_->host().wake(info_.members[peer]);
  }

  /// Gives `message` the first receive that matches it.
  void match_receive(IncomingMessage& message) {
    const auto receive = std::ranges::find_if(receives_, [&](const QueuedTransfer& pending) {
      return matches(pending.transfer, message.sender, message.header);
    });
    if (!message.receive && receive != receives_.end()) {
      message.header.check(receive->transfer, message.sender, info_);
      message.receive = std::move(*receive);
      message.receive->transfer.peer = message.sender;
      receives_.erase(receive);
    }
  }

  void deliver_if_whole(IncomingMessage& message) {
    if (message.receive && message.received == message.bytes) {
      std::ranges::copy(message.early, bytes_of(message.receive->transfer));
      finished_.push_back({std::move(message.receive->transfer), message.sender});
      incoming_.remove_if([&](const IncomingMessage& other) { return &other == &message; });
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
    for_each_pending([&](const QueuedTransfer& pending) {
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
  std::vector<PeerQueues> peers_;
  std::list<QueuedTransfer> receives_;
  std::list<IncomingMessage> incoming_;
  /// Whether a receive has been posted that may match a message in `incoming_`.
  bool has_new_receive_ = false;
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
