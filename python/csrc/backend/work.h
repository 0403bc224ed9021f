#pragma once

#include <ATen/record_function.h>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "base/deadline.h"
#include "comm/completion.h"

namespace isograd::python {

/// An event in torch's profiler, which ends when it is destroyed.
using ProfilerEvent = std::unique_ptr<at::RecordFunction>;

/// Begins the event of a backend's call as Gloo does, under the name "isograd:CALL" and with the
/// shapes of the inputs. Null if the profiler is not recording.
ProfilerEvent begin_event(std::string_view call, at::TensorList inputs);

/// torch.distributed's handle to a call. Dropping it does not cancel the call. Thread-safe.
class BackendWork final : public c10d::Work {
 public:
  using FuturePtr = c10::intrusive_ptr<c10::ivalue::Future>;

  /// A null `completion` stands for a call that has already ended well.
  BackendWork(c10d::OpType type, std::vector<at::Tensor> results, CompletionPtr completion);

  /// Makes `wait` fail `job` at `deadline`. Call it before the handle is shared.
  void limit(std::shared_ptr<Job> job, Deadline deadline);
  /// Runs `action` after the call, and before its future completes. Unlike the call itself,
  /// `action` may use tensors that Python has seen. Call this before the handle is shared.
  void end_with(std::function<void()> action);
  /// Has `event` last until `wait` returns or the handle is dropped. It cannot end with the call
  /// itself, because the profiler does not follow the communicator's thread. Call this before the
  /// handle is shared.
  void profile(ProfilerEvent event) { event_ = std::move(event); }

  bool isCompleted() override;
  [[nodiscard]] bool isSuccess() const override;
  [[nodiscard]] std::exception_ptr exception() const override;
  [[nodiscard]] int sourceRank() const override;
  std::vector<at::Tensor> result() override;
  /// Throws a `TimeoutError` after a `timeout` other than zero, and leaves the call pending.
  bool wait(std::chrono::milliseconds timeout) override;
  FuturePtr getFuture() override;

 private:
  /// Returns the future, and makes it on first use, since most calls never need one. `action` runs
  /// before it completes.
  FuturePtr future_after(std::function<void()> action);
  [[nodiscard]] FuturePtr future_if_any() const;

  const std::vector<at::Tensor> results_;
  const CompletionPtr completion_;
  std::shared_ptr<Job> job_;
  std::optional<Deadline> deadline_;
  FuturePtr future_;
  ProfilerEvent event_;
};

}  // namespace isograd::python
