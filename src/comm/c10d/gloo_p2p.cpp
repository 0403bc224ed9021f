// Each message takes two Gloo sends: a header under the user's tag, and the data under a reserved
// tag. The receiver asks for the data only after it has checked the header. A Gloo transfer can
// only be waited for by blocking, so each has a thread, and one more thread enforces the deadlines.

#include <ATen/ops/empty.h>
#include <isograd/error.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <condition_variable>
#include <cstring>
#include <list>
#include <thread>

#include "base/quiet_pipes.h"
#include "base/threads.h"
#include "comm/c10d/gloo.h"
#include "job/job.h"
#include "job/wait.h"

namespace isograd {
namespace {

constexpr int kFirstDataTag = kTagLimit;

struct GlooHeader {
  MessageHeader message;
  std::int64_t data_tag = 0;
};

struct PendingTransfer {
  PendingTransfer(Transfer transfer, Milliseconds timeout)
      : transfer(std::move(transfer)), deadline(timeout) {}

  Transfer transfer;
  Deadline deadline;
  PeerWatch peer_watch;
  std::vector<at::Tensor> header{at::empty({sizeof(GlooHeader)}, at::kByte)};
  std::vector<at::Tensor> data{transfer.data};
  // Under the transport's lock.
  std::vector<c10::intrusive_ptr<c10d::Work>> works;
  std::exception_ptr error;
  bool header_done = false;
  bool ended = false;
  std::thread thread;
};

class GlooP2PTransport final : public P2PTransport {
 public:
  explicit GlooP2PTransport(std::shared_ptr<GlooGroup> group)
      : group_(std::move(group)), info_(group_->info()) {}

  ~GlooP2PTransport() override {
    {
      const std::scoped_lock lock(mutex_);
      closing_ = true;
      cancel_all(std::make_exception_ptr(UsageError("The group was destroyed during the call.")));
    }
    changed_.notify_all();
    if (watcher_.joinable()) {
      watcher_.join();
    }
  }

  [[nodiscard]] bool buffers() const override { return false; }

  void start(Transfer transfer) override {
    const QuietPipes quiet;
    const std::scoped_lock lock(mutex_);
    PendingTransfer& pending =
        pending_transfers_.emplace_back(std::move(transfer), info_.timeout.get());
    // Posting here, not on the transfer's thread, keeps the caller's order.
    pending.error = attempt(pending, [&] { post(pending); });
    pending.thread = start_thread([this, &pending] { run(pending); });
    if (!watcher_.joinable()) {
      watcher_ = start_thread([this] { watch(); });
    }
    changed_.notify_all();
  }

  void drive(Transfer transfer, const std::function<void()>& /*while_idle*/) override {
    start(std::move(transfer));
  }

 private:
  /// Returns the job's failure if `action` throws.
  template <typename Action>
  std::exception_ptr attempt(const PendingTransfer& pending, Action action) {
    try {
      try {
        action();
      } catch (const Error&) {
        throw;
      } catch (const std::exception& error) {
        fail_in_library(info_, "Gloo", pending.transfer.name(info_), pending.transfer.peers(info_),
                        error);
      }
    } catch (const Error&) {
      return std::current_exception();
    }
    return nullptr;
  }

  void post(PendingTransfer& pending) {
    info_.job->status().check();
    const Transfer& transfer = pending.transfer;
    c10d::Backend& backend = group_->backend();
    if (transfer.direction == Transfer::Direction::Receive) {
      pending.works = {transfer.peer == kAnyRank
                           ? backend.recvAnysource(pending.header, transfer.tag)
                           : backend.recv(pending.header, transfer.peer, transfer.tag)};
      return;
    }
    const int data_tag = kFirstDataTag + static_cast<int>(sends_++ % kFirstDataTag);
    const GlooHeader header{MessageHeader::of(transfer), data_tag};
    std::memcpy(pending.header[0].data_ptr(), &header, sizeof header);
    pending.works = {backend.send(pending.header, transfer.peer, transfer.tag)};
    if (transfer.data.numel() > 0) {
      pending.works.push_back(backend.send(pending.data, transfer.peer, data_tag));
    }
  }

  /// Waits for the transfer's `index`th work, if it has one. False if the transfer was cancelled.
  bool await(PendingTransfer& pending, std::size_t index) {
    std::unique_lock lock(mutex_);
    pending.header_done = index > 0;
    if (pending.error || index >= pending.works.size()) {
      return !pending.error;
    }
    const auto work = pending.works[index];
    lock.unlock();
    return work->wait(library_timeout(info_));
  }

  /// Returns the sender.
  int ask_for_data(PendingTransfer& pending) {
    const std::scoped_lock lock(mutex_);
    const Transfer& transfer = pending.transfer;
    const int sender = transfer.peer == kAnyRank ? pending.works[0]->sourceRank() : transfer.peer;
    const auto& header = *static_cast<const GlooHeader*>(pending.header[0].data_ptr());
    header.message.check(transfer, sender, info_);
    if (transfer.data.numel() > 0) {
      pending.works.push_back(
          group_->backend().recv(pending.data, sender, static_cast<int>(header.data_tag)));
    }
    return sender;
  }

  void run(PendingTransfer& pending) {
    Wait::mark_background_thread();
    int peer = pending.transfer.peer;
    bool whole = false;
    std::exception_ptr error = attempt(pending, [&] {
      if (await(pending, 0)) {
        if (pending.transfer.direction == Transfer::Direction::Receive) {
          peer = ask_for_data(pending);
        }
        whole = await(pending, 1);
      }
    });
    std::unique_lock lock(mutex_);
    if (!whole && pending.error) {
      error = pending.error;
    }
    pending.works.clear();
    lock.unlock();
    pending.transfer.finish(peer, error);
    lock.lock();
    pending.ended = true;
    changed_.notify_all();
  }

  void cancel_all(const std::exception_ptr& error) {
    for (PendingTransfer& pending : pending_transfers_) {
      if (!pending.error) {
        pending.error = error;
        for (const auto& work : pending.works) {
          work->abort();
        }
      }
    }
  }

  void check(PendingTransfer& pending) {
    const Transfer& transfer = pending.transfer;
    if (pending.works.empty()) {
      return;
    }
    if (pending.deadline.passed()) {
      fail_overdue(info_, transfer);
    }
    // A receive from any rank can outlast the departure of some.
    const bool awaits_header = transfer.peer != kAnyRank && !pending.header_done;
    if (const auto missing = pending.peer_watch.missing(
            *info_.job, transfer.peers(info_),
            awaits_header ? PeerWatch::Phase::Handshake : PeerWatch::Phase::Data)) {
      info_.job->fail_without(*missing, transfer.name(info_));
    }
  }

  void watch() {
    std::unique_lock lock(mutex_);
    while (!closing_ || !pending_transfers_.empty()) {
      if (pending_transfers_.empty()) {
        changed_.wait(lock);
      } else {
        changed_.wait_for(lock, Wait::kPoll);
      }
      std::list<PendingTransfer> ended;
      try {
        for (auto pending = pending_transfers_.begin(); pending != pending_transfers_.end();) {
          const auto current = pending++;
          if (current->ended) {
            ended.splice(ended.end(), pending_transfers_, current);
          }
        }
        info_.job->status().check();
        std::ranges::for_each(pending_transfers_,
                              [&](PendingTransfer& pending) { check(pending); });
      } catch (const Error&) {
        cancel_all(std::current_exception());
      }
      // Dropping a tensor may take the GIL.
      lock.unlock();
      for (PendingTransfer& pending : ended) {
        pending.thread.join();
      }
      ended.clear();
      lock.lock();
    }
  }

  const std::shared_ptr<GlooGroup> group_;
  const GroupInfo& info_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<PendingTransfer> pending_transfers_;
  std::uint64_t sends_ = 0;
  bool closing_ = false;
  std::thread watcher_;
};

}  // namespace

std::unique_ptr<P2PTransport> make_gloo_p2p(std::shared_ptr<GlooGroup> group) {
  return std::make_unique<GlooP2PTransport>(std::move(group));
}

}  // namespace isograd
