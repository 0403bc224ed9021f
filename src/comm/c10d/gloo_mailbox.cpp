// A message is two of Gloo's: a header under the user's tag, and the data under a tag of its own,
// which the receiver asks for only after it has checked the header. Gloo's transfers can only be
// waited for by blocking, so each has a thread, and one more thread watches over them.

#include <ATen/ops/empty.h>
#include <isograd/error.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <condition_variable>
#include <cstring>
#include <list>
#include <thread>

#include "base/quiet_pipes.h"
#include "comm/c10d/gloo.h"
#include "job/job.h"
#include "job/wait.h"

namespace isograd {
namespace {

constexpr int kFirstDataTag = kTagLimit;

struct Header {
  Envelope envelope;
  std::int64_t data_tag = 0;
};

struct Errand {
  Errand(Transfer transfer, Milliseconds timeout)
      : transfer(std::move(transfer)), deadline(timeout) {}

  Transfer transfer;
  Deadline deadline;
  Lookout lookout;
  std::vector<at::Tensor> header{at::empty({sizeof(Header)}, at::kByte)};
  std::vector<at::Tensor> data{transfer.data};
  // Under the mailbox's lock.
  std::vector<c10::intrusive_ptr<c10d::Work>> works;
  std::exception_ptr error;
  bool greeted = false;
  bool ended = false;
  std::thread thread;
};

class GlooMailbox final : public Mailbox {
 public:
  explicit GlooMailbox(std::shared_ptr<GlooGroup> group)
      : group_(std::move(group)), info_(group_->info()) {}

  ~GlooMailbox() override {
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
    Errand& errand = errands_.emplace_back(std::move(transfer), info_.timeout);
    // Posting here, not on the errand's thread, keeps the caller's order.
    errand.error = attempt(errand, [&] { post(errand); });
    errand.thread = std::thread([this, &errand] { run(errand); });
    if (!watcher_.joinable()) {
      watcher_ = std::thread([this] { watch(); });
    }
    changed_.notify_all();
  }

  void drive(Transfer transfer, const std::function<void()>& /*while_idle*/) override {
    start(std::move(transfer));
  }

 private:
  /// Returns the job's failure if `action` throws.
  template <typename Action>
  std::exception_ptr attempt(const Errand& errand, Action action) {
    try {
      try {
        action();
      } catch (const Error&) {
        throw;
      } catch (const std::exception& error) {
        fail_in_library(info_, "Gloo", errand.transfer.name(info_), errand.transfer.peers(info_),
                        error);
      }
    } catch (const Error&) {
      return std::current_exception();
    }
    return nullptr;
  }

  void post(Errand& errand) {
    info_.job->status().check();
    const Transfer& transfer = errand.transfer;
    c10d::Backend& backend = group_->backend();
    if (transfer.direction == Transfer::Direction::Receive) {
      errand.works = {transfer.peer == kAnyRank
                          ? backend.recvAnysource(errand.header, transfer.tag)
                          : backend.recv(errand.header, transfer.peer, transfer.tag)};
      return;
    }
    const int data_tag = kFirstDataTag + static_cast<int>(sends_++ % kFirstDataTag);
    const Header header{Envelope::of(transfer), data_tag};
    std::memcpy(errand.header[0].data_ptr(), &header, sizeof header);
    errand.works = {backend.send(errand.header, transfer.peer, transfer.tag)};
    if (transfer.data.numel() > 0) {
      errand.works.push_back(backend.send(errand.data, transfer.peer, data_tag));
    }
  }

  /// Waits for the errand's `index`th work, if it has one. False if the errand was cancelled.
  bool await(Errand& errand, std::size_t index) {
    std::unique_lock lock(mutex_);
    errand.greeted = index > 0;
    if (errand.error || index >= errand.works.size()) {
      return !errand.error;
    }
    const auto work = errand.works[index];
    lock.unlock();
    return work->wait(library_timeout(info_));
  }

  /// Returns the sender.
  int ask_for_data(Errand& errand) {
    const std::scoped_lock lock(mutex_);
    const Transfer& transfer = errand.transfer;
    const int sender = transfer.peer == kAnyRank ? errand.works[0]->sourceRank() : transfer.peer;
    const auto& header = *static_cast<const Header*>(errand.header[0].data_ptr());
    header.envelope.check(transfer, sender, info_);
    if (transfer.data.numel() > 0) {
      errand.works.push_back(
          group_->backend().recv(errand.data, sender, static_cast<int>(header.data_tag)));
    }
    return sender;
  }

  void run(Errand& errand) {
    Wait::mark_background_thread();
    int peer = errand.transfer.peer;
    bool whole = false;
    std::exception_ptr error = attempt(errand, [&] {
      if (await(errand, 0)) {
        if (errand.transfer.direction == Transfer::Direction::Receive) {
          peer = ask_for_data(errand);
        }
        whole = await(errand, 1);
      }
    });
    std::unique_lock lock(mutex_);
    if (!whole && errand.error) {
      error = errand.error;
    }
    errand.works.clear();
    lock.unlock();
    errand.transfer.finish(peer, error);
    lock.lock();
    errand.ended = true;
    changed_.notify_all();
  }

  void cancel_all(const std::exception_ptr& error) {
    for (Errand& errand : errands_) {
      if (!errand.error) {
        errand.error = error;
        for (const auto& work : errand.works) {
          work->abort();
        }
      }
    }
  }

  void check(Errand& errand) {
    const Transfer& transfer = errand.transfer;
    if (errand.works.empty()) {
      return;
    }
    if (errand.deadline.passed()) {
      fail_overdue(info_, transfer);
    }
    // A receive from any rank can outlast the departure of some.
    const bool greeting = transfer.peer != kAnyRank && !errand.greeted;
    if (const auto missing =
            errand.lookout.missing(*info_.job, transfer.peers(info_),
                                   greeting ? Lookout::Stage::Greeting : Lookout::Stage::Data)) {
      info_.job->fail_without(*missing, transfer.name(info_));
    }
  }

  void watch() {
    std::unique_lock lock(mutex_);
    while (!closing_ || !errands_.empty()) {
      if (errands_.empty()) {
        changed_.wait(lock);
      } else {
        changed_.wait_for(lock, Wait::kPoll);
      }
      std::list<Errand> ended;
      try {
        for (auto errand = errands_.begin(); errand != errands_.end();) {
          const auto current = errand++;
          if (current->ended) {
            ended.splice(ended.end(), errands_, current);
          }
        }
        info_.job->status().check();
        std::ranges::for_each(errands_, [&](Errand& errand) { check(errand); });
      } catch (const Error&) {
        cancel_all(std::current_exception());
      }
      // Dropping a tensor may take Python's lock.
      lock.unlock();
      for (Errand& errand : ended) {
        errand.thread.join();
      }
      ended.clear();
      lock.lock();
    }
  }

  const std::shared_ptr<GlooGroup> group_;
  const GroupInfo& info_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<Errand> errands_;
  std::uint64_t sends_ = 0;
  bool closing_ = false;
  std::thread watcher_;
};

}  // namespace

std::unique_ptr<Mailbox> make_gloo_mailbox(std::shared_ptr<GlooGroup> group) {
  return std::make_unique<GlooMailbox>(std::move(group));
}

}  // namespace isograd
