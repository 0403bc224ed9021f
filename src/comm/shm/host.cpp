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

/// How long to spin before sleeping. Ranks that do equal work arrive within a few milliseconds of
/// each other, and waking a sleeper costs 50 us or more.
constexpr microseconds kSpinWithOwnCore{3000};
constexpr microseconds kSpinWithSharedCore{20};

/// Where a rank sleeps. A sleeper increments `sleepers` and then tests its condition; a waker makes
/// the condition true and then reads `sleepers`. All of it is sequentially consistent, so one of
/// them sees the other.
struct Futex {
  std::atomic<std::uint32_t> wakes;
  std::atomic<std::uint32_t> sleepers;
};

Futex& futex_in(const Mapping& page) {
  return *reinterpret_cast<Futex*>(page.data());
}

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

ShmHost::ShmHost(Job& job)
    : rank_(job.rank()),
      spin_limit_(std::ssize(job.neighbours()) <= job.host_cores() ? kSpinWithOwnCore
                                                                   : kSpinWithSharedCore) {
  Extent first_page;
  try {
    heap_ = std::make_shared<Heap>();
    Mapping futex = heap_->allocate(sizeof(Futex));
    first_page = futex.extent();
    peers_[rank_].futex = std::move(futex);
  } catch (const Error&) {
    // Groups with this rank fall back to Gloo.
    heap_ = nullptr;
    peers_.clear();
  }
  for (auto& [rank, file] : exchange_files(job, heap_ ? heap_->file() : -1)) {
    if (heap_) {
      Mapping futex(file.get(), first_page, Mapping::Access::ReadWrite);
      peers_[rank] = {std::move(file), std::move(futex)};
    }
  }
}

bool ShmHost::shares_with(std::span<const int> ranks) const {
  return std::ranges::all_of(ranks, [&](int rank) { return peers_.contains(rank); });
}

int ShmHost::file_of(int rank) const {
  return rank == rank_ ? heap_->file() : peers_.at(rank).file.get();
}

Mapping ShmHost::map(int rank, Extent extent, Mapping::Paging paging) const {
  return {file_of(rank), extent, Mapping::Access::Read, paging};
}

std::optional<std::uint64_t> ShmHost::read_word(int rank, std::uint64_t offset) const {
  std::uint64_t word = 0;
  const ssize_t bytes = ::pread(file_of(rank), &word, sizeof word, static_cast<off_t>(offset));
  return bytes == sizeof word ? std::optional(word) : std::nullopt;
}

bool ShmHost::spin(c10::function_ref<bool()> ready) const {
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
  // sched_yield would hand a whole time slice to any busy process. Instead each failure halves the
  // time of the next spin, so a thread soon sleeps at once while a peer has no core.
  thread_local microseconds credit = kSpinWithOwnCore;
  const microseconds limit = Wait::on_background_thread() ? kSpinWithSharedCore : spin_limit_;
  const auto end = Clock::now() + std::min(credit, limit);
  do {
    if (poll()) {
      credit = std::min(credit * 2, kSpinWithOwnCore);
      return true;
    }
  } while (Clock::now() < end);
  credit = std::max(credit / 2, kSpinWithSharedCore);
  return false;
}

bool ShmHost::sleep(c10::function_ref<bool()> ready) const {
  Futex& futex = futex_in(peers_.at(rank_).futex);
  const std::uint32_t wakes = futex.wakes.load();
  ++futex.sleepers;
  const bool ready_at_once = ready();
  if (!ready_at_once) {
    const timespec limit{.tv_nsec = std::chrono::nanoseconds(Wait::kPoll).count()};
    ::syscall(SYS_futex, &futex.wakes, FUTEX_WAIT, wakes, &limit, nullptr, 0);
  }
  --futex.sleepers;
  return ready_at_once || ready();
}

void ShmHost::wake(int rank) const {
  Futex& futex = futex_in(peers_.at(rank).futex);
  if (futex.sleepers.load() != 0) {
    ++futex.wakes;
    ::syscall(SYS_futex, &futex.wakes, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }
}

}  // namespace isograd
