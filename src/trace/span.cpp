#include "trace/span.h"

#include <ATen/record_function.h>
#include <unistd.h>

#include <array>
#include <optional>
#include <string>

#include "compat/profiler.h"
#include "trace/recorder.h"

namespace isograd {
namespace {

/// How many waits enclose this thread's code. Only an outermost wait adds to the rank's waiting
/// time. Background threads start at one, so that theirs never do.
thread_local int wait_depth = 0;

const char* category_of(Activity activity) {
  static constexpr std::array kNames{"backward", "bucket",   "call", "wait",
                                     "update",   "pipeline", "rpc",  "serving"};
  return kNames.at(static_cast<std::size_t>(activity));
}

}  // namespace

struct Span::Open {
  trace::Recorder* recorder = nullptr;
  trace::Event event;
  std::optional<at::RecordFunction> profiled;
};

Span::Span(Activity activity, std::string_view name, std::int64_t number) {
  trace::Recorder* recorder = trace::Recorder::active();
  auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE);
  if (recorder == nullptr && !callbacks) {
    return;
  }
  open_ = std::make_unique<Open>();
  // The span of a backward pass begins inside one of its nodes and ends outside that node, which a
  // stack of ranges cannot show.
  if (callbacks && (activity != Activity::Backward || !profiler_keeps_a_stack())) {
    at::RecordFunction& profiled = open_->profiled.emplace(*std::move(callbacks));
    if (activity == Activity::Backward) {
      mark_asynchronous(profiled);
    }
    profiled.before("isograd: " + std::string(name));
  }
  open_->recorder = recorder;
  thread_local const int thread = ::gettid();
  open_->event = {.category = category_of(activity),
                  .name = std::string(name),
                  .number = number == kNoNumber ? std::nullopt : std::optional(number),
                  .thread = thread,
                  .is_wait = activity == Activity::Wait,
                  .counts = activity == Activity::Wait && wait_depth++ == 0,
                  .begin = Clock::now()};
}

Span::~Span() {
  if (!open_) {
    return;
  }
  wait_depth -= open_->event.is_wait ? 1 : 0;
  if (open_->recorder != nullptr) {
    open_->recorder->add(open_->event);
  }
}

void Span::mark_background_thread() {
  ++wait_depth;
}

}  // namespace isograd
