#include "comm/shm/host.h"

#include <isograd/error.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <climits>

#include "comm/shm/file_exchange.h"
#include "job/job.h"
#include "job/wait.h"

namespace isograd {
namespace {

using std::chrono::microseconds;

/// Ranks of a training step arrive within about this time, and waking a sleeper costs 50 us or
/// more.
constexpr microseconds kPatienceWithOwnCore{3000};
constexpr microseconds kPatienceWithSharedCore{20};

/// A sleeper counts itself in and then tests its condition; a waker makes the condition true and
/// then reads the count. All of it is sequentially consistent, so one of them sees the other.
struct Doorbell {
  std::atomic<std::uint32_t> rings;
  std::atomic<std::uint32_t> sleepers;
};

Doorbell& doorbell_in(const Mapping& page) {
  return *reinterpret_cast<Doorbell*>(page.data());
}

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

Host::Host(Job& job)
    : rank_(job.rank()),
      patience_(std::ssize(job.neighbours()) <= job.host_cores() ? kPatienceWithOwnCore
                                                                 : kPatienceWithSharedCore) {
  Extent first_page;
  try {
    heap_ = std::make_shared<Heap>();
    Mapping doorbell = heap_->allocate(sizeof(Doorbell));
    first_page = doorbell.extent();
    peers_[rank_].doorbell = std::move(doorbell);
  } catch (const Error&) {
    // Groups with this rank fall back to Gloo.
    heap_ = nullptr;
    peers_.clear();
  }
  for (auto& [rank, file] : exchange_files(job, heap_ ? heap_->file() : -1)) {
    if (heap_) {
      Mapping doorbell(file.get(), first_page, Mapping::Access::ReadWrite);
      peers_[rank] = {std::move(file), std::move(doorbell)};
    }
  }
}

bool Host::shares_with(std::span<const int> ranks) const {
  return std::ranges::all_of(ranks, [&](int rank) { return peers_.contains(rank); });
}

int Host::file_of(int rank) const {
  return rank == rank_ ? heap_->file() : peers_.at(rank).file.get();
}

Mapping Host::map(int rank, Extent extent) const {
  return {file_of(rank), extent, Mapping::Access::Read};
}

bool Host::reads_zero(int rank, std::uint64_t offset) const {
  char byte = 0;
  return ::pread(file_of(rank), &byte, 1, static_cast<off_t>(offset)) == 1 && byte == 0;
}

bool Host::spin(c10::function_ref<bool()> ready) const {
  const auto poll = [&] {
    for (int i = 0; i < 64; ++i) {
      if (ready()) {
        return true;
      }
      relax();
    }
    return false;
  };
  if (poll()) {
    return true;
  }
  // No sched_yield: it hands a whole time slice to any busy process. Polling that keeps failing, as
  // it does while a peer has no core, gives way to sleeping instead.
  thread_local microseconds credit = kPatienceWithOwnCore;
  const microseconds limit = Wait::on_background_thread() ? kPatienceWithSharedCore : patience_;
  const auto end = Clock::now() + std::min(credit, limit);
  do {
    if (poll()) {
      credit = std::min(credit * 2, kPatienceWithOwnCore);
      return true;
    }
  } while (Clock::now() < end);
  credit = std::max(credit / 2, kPatienceWithSharedCore);
  return false;
}

bool Host::sleep(c10::function_ref<bool()> ready) const {
  Doorbell& doorbell = doorbell_in(peers_.at(rank_).doorbell);
  const std::uint32_t rings = doorbell.rings.load();
  ++doorbell.sleepers;
  const bool ready_at_once = ready();
  if (!ready_at_once) {
    const timespec limit{.tv_nsec = std::chrono::nanoseconds(Wait::kPoll).count()};
    ::syscall(SYS_futex, &doorbell.rings, FUTEX_WAIT, rings, &limit, nullptr, 0);
  }
  --doorbell.sleepers;
  return ready_at_once || ready();
}

void Host::wake(int rank) const {
  Doorbell& doorbell = doorbell_in(peers_.at(rank).doorbell);
  if (doorbell.sleepers.load() != 0) {
    ++doorbell.rings;
    ::syscall(SYS_futex, &doorbell.rings, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }
}

}  // namespace isograd
