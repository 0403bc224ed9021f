#include "trace/span.h"

#include <ATen/record_function.h>

#include <array>
#include <optional>
#include <string>

#include "compat/profiler.h"
#include "trace/meter.h"
#include "trace/recorder.h"

namespace isograd {
namespace {

/// How many waits enclose this thread's code. Only an outermost wait adds to the rank's waiting
/// time. Background threads start at one, so that theirs never do.
thread_local int wait_depth = 0;

/// That of the innermost span on this thread that has one.
thread_local const std::string* current_module = nullptr;

const char* category_of(Activity activity) {
  static constexpr std::array kNames{"backward", "bucket", "call",    "wait",   "update",
                                     "pipeline", "rpc",    "serving", "unshard"};
  return kNames.at(static_cast<std::size_t>(activity));
}

std::string module_of(const std::string& parameter) {
  return parameter.substr(0, parameter.rfind('.'));
}

}  // namespace

struct Span::Open {
  trace::Recorder* recorder = nullptr;
  trace::Event event;
  std::optional<at::RecordFunction> profiled;
  /// Set if this span has replaced `current_module`.
  std::optional<const std::string*> outer_module;
};

Span::Span(Activity activity, std::string_view name, std::int64_t number) {
  const bool counts = activity == Activity::Wait && wait_depth == 0;
  if (activity == Activity::Wait) {
    ++wait_depth;
    wait_begin_ = Clock::now();
  }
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
  const bool inherits_module = current_module != nullptr && activity != Activity::Backward;
  open_->event = {.category = category_of(activity),
                  .name = std::string(name),
                  .number = number == kNoNumber ? std::nullopt : std::optional(number),
                  .module = inherits_module ? *current_module : "",
                  .is_wait = activity == Activity::Wait,
                  .counts = counts};
}

Span::~Span() {
  if (wait_begin_ && --wait_depth == 0) {
    trace::count_wait(Clock::now() - *wait_begin_);
  }
  if (!open_) {
    return;
  }
  current_module = open_->outer_module.value_or(current_module);
  if (open_->recorder != nullptr) {
    open_->recorder->add(open_->event);
  }
}

void Span::set_module(std::string module) {
  if (open_) {
    open_->event.module = std::move(module);
    open_->outer_module = std::exchange(current_module, &open_->event.module);
  }
}

void Span::mark_background_thread() {
  ++wait_depth;
}

std::string modules_between(const std::string& first, const std::string& last) {
  const std::string from = module_of(first);
  const std::string to = module_of(last);
  return from == to ? from : from + " to " + to;
}

}  // namespace isograd
