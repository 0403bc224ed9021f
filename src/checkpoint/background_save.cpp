#include "checkpoint/background_save.h"

#include <isograd/error.h>

#include "base/interrupt.h"
#include "base/text.h"
#include "base/threads.h"
#include "comm/completion.h"
#include "device/errors.h"
#include "job/wait.h"

namespace isograd::checkpoint {
namespace {

struct LatestSave {
  std::mutex mutex;
  std::shared_ptr<BackgroundSave> save;
};

/// Never destroyed: the save's exit handler ends it while its communicator still works.
LatestSave& latest_save() {
  static auto* const latest = new LatestSave;
  return *latest;
}

}  // namespace

std::shared_ptr<BackgroundSave> BackgroundSave::start(Path path, std::function<void()> write) {
  auto save = make_process_local<BackgroundSave>(std::move(path), std::move(write));
  std::shared_ptr<BackgroundSave> earlier;  // Outlives the lock, because its destructor may block.
  const std::scoped_lock lock(latest_save().mutex);
  earlier = std::exchange(latest_save().save, save);
  return save;
}

std::shared_ptr<BackgroundSave> BackgroundSave::ended(const std::exception_ptr& error) {
  auto save = make_process_local<BackgroundSave>(Path(), [error] {
    if (error) {
      std::rethrow_exception(error);
    }
  });
  save->is_reported_ = true;
  save->join();
  return save;
}

std::shared_ptr<BackgroundSave> BackgroundSave::latest() {
  const std::scoped_lock lock(latest_save().mutex);
  const std::shared_ptr<BackgroundSave>& save = latest_save().save;
  return save && save->origin_.is_this_process() ? save : nullptr;
}

void BackgroundSave::await_latest() {
  if (const std::shared_ptr<BackgroundSave> save = latest()) {
    save->settle();
  }
}

std::optional<std::string> BackgroundSave::take_latest_failure() {
  const std::shared_ptr<BackgroundSave> save = latest();
  if (!save) {
    return std::nullopt;
  }
  save->settle();
  return save->take_failure();
}

BackgroundSave::BackgroundSave(Path path, std::function<void()> write)
    : path_(std::move(path)), write_(std::move(write)) {
  std::packaged_task<void()> task([this] {
    Wait::mark_background_thread();
    write_();
  });
  outcome_ = task.get_future();
  thread_ = start_thread(std::move(task));
  at_exit_.emplace([this] { close(); });
}

BackgroundSave::~BackgroundSave() {
  at_exit_.reset();
  close();
}

bool BackgroundSave::done() const {
  check_origin(origin_);
  return outcome_.wait_for(Milliseconds::zero()) == std::future_status::ready;
}

void BackgroundSave::wait() {
  for (std::shared_ptr<BackgroundSave> repeat;;) {
    BackgroundSave& attempt = repeat ? *repeat : *this;
    attempt.settle();
    attempt.is_reported_ = true;
    try {
      attempt.outcome_.get();
      return;
    } catch (const PeerError&) {
      repeat = retry_ ? retry_(attempt) : nullptr;
      if (!repeat) {
        throw;
      }
    }
  }
}

void BackgroundSave::settle() {
  check_origin(origin_);
  while (outcome_.wait_for(Wait::kPoll) != std::future_status::ready) {
    check_interrupt();
  }
  join();
}

void BackgroundSave::join() {
  std::call_once(joined_, [&] {
    thread_.join();
    write_ = nullptr;
  });
}

std::optional<std::string> BackgroundSave::take_failure() {
  try {
    if (!is_reported_.exchange(true)) {
      outcome_.get();
    }
    return std::nullopt;
  } catch (const std::exception& error) {
    return text("The background save to ", path_, " failed: ", message_of(error));
  }
}

void BackgroundSave::close() {
  join();
  if (const std::optional<std::string> failure = take_failure()) {
    warn(*failure);
  }
}

}  // namespace isograd::checkpoint
