#include "trace/user_ranges.h"

#include <ATen/record_function.h>

#include <mutex>
#include <string_view>

#include "trace/recorder.h"

namespace isograd::trace {
namespace {

struct UserRange final : at::ObserverContext {
  Event event{.category = "user"};
};

std::unique_ptr<at::ObserverContext> begin_range(const at::RecordFunction& function) {
  // isograd's own ranges are on the timeline already.
  if (Recorder::active() == nullptr || std::string_view(function.name()).starts_with("isograd:")) {
    return nullptr;
  }
  auto range = std::make_unique<UserRange>();
  range->event.name = function.name();
  return range;
}

void end_range(const at::RecordFunction& function, at::ObserverContext* context) {
  Recorder* recorder = Recorder::active();
  // An asynchronous range need not nest with its thread's others.
  if (const auto* range = dynamic_cast<UserRange*>(context);
      range != nullptr && recorder != nullptr && !function.isAsync()) {
    recorder->add(range->event);
  }
}

}  // namespace

std::shared_ptr<void> record_user_ranges() {
  static std::mutex mutex;
  static auto* const current = new std::weak_ptr<void>;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<void> registration = current->lock();
  if (!registration) {
    const at::CallbackHandle handle = at::addGlobalCallback(
        at::RecordFunctionCallback(begin_range, end_range).scopes({at::RecordScope::USER_SCOPE}));
    registration = {current, [handle](void*) { at::removeCallback(handle); }};
    *current = registration;
  }
  return registration;
}

}  // namespace isograd::trace
