#pragma once

// The ranks of a tensor-parallel group compute one batch together. Before each collective they
// *meet*: a small all-gather says which call each is in, has a `Sketch` of the tensors that should
// be the same on all, and tells of a rank that has aborted its step. An abort thus spreads to the
// whole group, and from each of its ranks to their data-parallel groups. The ranks also meet at the
// end of each backward pass, before any wrapper commits.

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "comm/communicator.h"
#include "compat/autograd.h"
#include "compat/tensor.h"
#include "gradients/step.h"
#include "tensor_parallel/sketch.h"
#include "tensor_parallel/split_random.h"

namespace isograd {

/// Makes the collective calls of all split layers on the same ranks. One thread at a time.
class TensorGroup final : public StepParticipant {
  struct Key {};

 public:
  /// Local. The one for the ranks of `comm`, which it makes if there is none.
  static std::shared_ptr<TensorGroup> of(const std::shared_ptr<Communicator>& comm,
                                         Rethrow rethrow = nullptr);
  /// Local. Null if there is none.
  static std::shared_ptr<TensorGroup> find(const Communicator& comm);
  TensorGroup(Key /*unused*/, std::shared_ptr<Communicator> comm, Rethrow rethrow);

  [[nodiscard]] const std::shared_ptr<Communicator>& comm() const { return comm_; }
  /// How many steps have been aborted. It is the same on all ranks after a meeting.
  [[nodiscard]] std::uint64_t aborts() const { return aborts_; }
  /// How many backward passes and calls of a pipeline have succeeded. The same on all ranks.
  [[nodiscard]] std::uint64_t passes() const { return passes_; }
  /// Local. Numbers the layers that have no name.
  int count_layer() { return ++layers_; }

  /// Local. Has the next meeting fail the job unless `tensor` is the same on all ranks. `problem`
  /// is the start of the message.
  void expect_equal(const at::Tensor& tensor, const std::string& problem);

  /// Collective. Meets the other ranks, which must name the same `call`, and then runs `collective`
  /// if it is not null. Returns each rank's `value`. Throws a `StepAbortedError` if a rank has
  /// aborted.
  std::vector<std::int64_t> meet(const std::string& call,
                                 c10::function_ref<void(const CallScope&)> collective = nullptr,
                                 std::int64_t value = 0);

  /// Collective. At the start of a model's forward pass: compares its integer `inputs`, and shares
  /// the random generators if they differ.
  void begin_forward(const std::vector<at::Tensor>& inputs, c10::Device device, bool is_training);
  /// Collective. Fails the job if a buffer differs: saves and aborts keep only rank 0's.
  void check_buffer(const std::string& name, const at::Tensor& buffer);
  /// Does not block. For an exception in the forward pass of a model that has no wrapper.
  void abort_forward() const;
  /// For a node of a backward pass. Has the ranks meet at the end of that pass.
  void enter_backward();

  /// Local. Until the next meeting, dropout on `device` draws other numbers than on other ranks.
  void split_random(c10::Device device) { random_.begin(device, comm_->info().rank); }

  /// The width of the latest column-parallel output, if it was gathered. A loss thus tells whole
  /// logits from split ones.
  void set_gathered_width(std::optional<std::int64_t> width) { gathered_width_ = width; }
  [[nodiscard]] std::optional<std::int64_t> gathered_width() const { return gathered_width_; }

  /// Local. Returns `wrap()`, or its earlier result if `input` was given last, and the ranks have
  /// not met since. So layers that take one input, as attention's do, share one node, and their
  /// gradients are added up before its all-reduce.
  at::Tensor wrap_once(const at::Tensor& input, c10::function_ref<at::Tensor()> wrap);

  /// Local. Has `action` run after each backward pass and the wrappers' commits, until it returns
  /// false.
  void after_each_pass(std::function<bool()> action) { after_pass_.push_back(std::move(action)); }

  /// A pipeline's call takes the place of the process's `Step`. It ends with `stop_in_pipeline`,
  /// which does not block, as soon as this rank stops computing, or else with `end_in_pipeline`.
  void begin_in_pipeline() { is_in_pipeline_ = true; }
  /// Returns whether the cause is another rank of this group.
  bool stop_in_pipeline();
  void end_in_pipeline();

 private:
  struct Report;
  struct Wrapped {
    WeakTensor input{at::Tensor()};
    std::int64_t version = 0;
    bool grad_mode = false;
    at::Tensor output;
  };

  /// As `meet`, but leaves it to the caller to abort the step.
  std::vector<std::int64_t> exchange(const std::string& call,
                                     c10::function_ref<void(const CallScope&)> collective,
                                     std::int64_t value);
  void check(const std::vector<Report>& reports, const std::string& call,
             const std::string& problem) const;
  /// Ends what lasts until the next meeting.
  void reset();

  void prepare() override {}
  void begin_pass() override {}
  void begin_sync(Attendance /*attendance*/) override {}
  void end_pass() override;
  bool commit(Attendance /*attendance*/) override { return false; }
  void announce_abort() noexcept override;
  void discard(Clearing /*clearing*/) override {}
  [[nodiscard]] bool trains_on_device() const override { return false; }
  [[nodiscard]] bool lacks_ranks() const override { return false; }

  const std::shared_ptr<Communicator> comm_;
  std::weak_ptr<TensorGroup> self_;
  int layers_ = 0;
  std::uint64_t meetings_ = 0;
  std::uint64_t aborts_ = 0;
  std::uint64_t passes_ = 0;
  std::optional<std::int64_t> gathered_width_;
  /// Of the tensors since the last meeting, and the message for the first of them.
  Sketch sketch_;
  std::string problem_;
  Wrapped wrapped_;
  SplitRandom random_;
  std::vector<std::function<bool()>> after_pass_;
  /// Whether another rank's abort has ended this step's meetings.
  bool heard_abort_ = false;
  bool is_in_pipeline_ = false;
  /// The last of autograd's tasks at whose end the ranks have met.
  int ended_task_ = kNoTask;
};

/// Collective. After an abort, which has stopped the ranks at different layers: gives them rank 0's
/// `buffers`, such as running statistics, unless they have other sizes there.
void share_buffers(Communicator& comm, const std::vector<at::Tensor>& buffers);

}  // namespace isograd
