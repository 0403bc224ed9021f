#include "tensor_parallel/tensor_group.h"

#include <c10/core/GradMode.h>
#include <c10/util/hash.h>
#include <isograd/error.h>

#include <algorithm>
#include <array>

#include "base/text.h"
#include "comm/agreement.h"
#include "compat/autograd_threads.h"
#include "device/random.h"
#include "gradients/replicas.h"
#include "job/job.h"

namespace isograd {
namespace {

constexpr const char* kMeeting = "a call of a tensor-parallel model";
/// Reading a tensor waits for an accelerator, so there the ranks compare theirs only in the first
/// meetings, and then once in a period. That is a prime, so that all layers have their turn.
constexpr std::uint64_t kFirstMeetings = 64;
constexpr std::uint64_t kDevicePeriod = 1021;

}  // namespace

/// What a rank brings to a meeting. It is sent as bytes.
struct TensorGroup::Report {
  /// A late abort comes after the ranks have agreed that the backward pass has succeeded.
  enum class Abort : std::uint8_t { None, Early, Late };

  Abort abort = Abort::None;
  std::size_t call_hash = 0;
  /// The end of the call's name, for a message.
  std::array<char, 96> call{};
  std::int64_t value = 0;
  Sketch sketch;

  [[nodiscard]] bool has_aborted() const { return abort != Abort::None; }

  /// The ranks that have not aborted late may have updated their slices already.
  static void check_late_aborts(const std::vector<Report>& reports, Job& job) {
    if (const auto late = std::ranges::count(reports, Abort::Late, &Report::abort);
        late > 0 && late < std::ssize(reports)) {
      job.fail(Fault::Peer,
               "Only some ranks of a tensor-parallel group have aborted a step, after the others "
               "had completed it. Restart from the last checkpoint.");
    }
  }
};

std::shared_ptr<TensorGroup> TensorGroup::find(const Communicator& comm) {
  for (const auto& participant : Step::automatic()->participants()) {
    auto group = std::dynamic_pointer_cast<TensorGroup>(participant);
    if (group && &group->comm_->job() == &comm.job() &&
        group->comm_->info().members == comm.info().members) {
      return group;
    }
  }
  return nullptr;
}

std::shared_ptr<TensorGroup> TensorGroup::of(const std::shared_ptr<Communicator>& comm,
                                             Rethrow rethrow) {
  std::shared_ptr<TensorGroup> group = find(*comm);
  if (!group) {
    group = std::make_shared<TensorGroup>(Key(), comm, rethrow);
    group->self_ = group;
    note_training_thread();
    Step::automatic()->add(group);
  }
  return group;
}

TensorGroup::TensorGroup(Key /*unused*/, std::shared_ptr<Communicator> comm, Rethrow rethrow)
    : StepParticipant(rethrow), comm_(std::move(comm)) {}

void TensorGroup::expect_equal(const at::Tensor& tensor, const std::string& problem) {
  Step::automatic()->await_failed_passes();
  if (comm_->info().size() > 1 &&
      (tensor.is_cpu() || meetings_ < kFirstMeetings || meetings_ % kDevicePeriod == 0)) {
    sketch_.add(tensor);
    problem_ = problem_.empty() ? problem : problem_;
  }
}

at::Tensor TensorGroup::wrap_once(const at::Tensor& input, c10::function_ref<at::Tensor()> wrap) {
  Step::automatic()->await_failed_passes();
  const std::int64_t version = input.is_inference() ? 0 : input._version();
  const bool grad_mode = c10::GradMode::is_enabled() && input.requires_grad();
  if (!wrapped_.input.refers_to(input) || wrapped_.version != version ||
      wrapped_.grad_mode != grad_mode) {
    wrapped_ = {WeakTensor(input), version, grad_mode, wrap()};
  }
  return wrapped_.output;
}

void TensorGroup::reset() {
  sketch_ = {};
  problem_.clear();
  wrapped_ = Wrapped();
  gathered_width_.reset();
  random_.end();
}

void TensorGroup::check(const std::vector<Report>& reports, const std::string& call,
                        const std::string& problem) const {
  const GroupInfo& info = comm_->info();
  for (int rank = 1; rank < info.size(); ++rank) {
    const std::array ranks{info.members[0], info.members[rank]};
    if (reports[rank].call_hash != reports[0].call_hash) {
      info.job->fail(
          Fault::Mismatch,
          text("The ranks of a tensor-parallel group are at different points: rank ", ranks[0],
               " at ", reports[0].call.data(), ", and rank ", ranks[1], " at ",
               reports[rank].call.data(), ". All must run the same passes on the same batch."));
    }
    if (!reports[rank].sketch.is_close_to(reports[0].sketch)) {
      info.job->fail(Fault::Mismatch, text("Tensor-parallel ", rank_list(ranks), " disagree at ",
                                           call, ": ", problem));
    }
  }
}

std::vector<std::int64_t> TensorGroup::exchange(
    const std::string& call, c10::function_ref<void(const CallScope&)> collective,
    std::int64_t value) {
  Step::automatic()->await_failed_passes();
  Report own{.call_hash = c10::get_hash(call), .value = value, .sketch = sketch_};
  const std::size_t shown = std::min(call.size(), own.call.size() - 1);
  call.copy(own.call.data(), shown, call.size() - shown);
  const std::string problem = std::move(problem_);
  reset();
  ++meetings_;

  std::vector<Report> reports;
  comm_->run(kMeeting, [&](const CallScope& scope) {
    reports = all_gather_value(scope, own);
    Report::check_late_aborts(reports, comm_->job());
    heard_abort_ = std::ranges::any_of(reports, &Report::has_aborted);
    if (!heard_abort_) {
      check(reports, call, problem);
      if (collective) {
        collective(scope);
      }
    }
  });
  if (heard_abort_) {
    const auto first = std::ranges::find_if(reports, &Report::has_aborted) - reports.begin();
    throw StepAbortedError(text("Rank ", comm_->info().members[first],
                                " of this tensor-parallel group has aborted the step. Clear the "
                                "gradients, and start the step again."));
  }
  return c10::fmap(reports, [](const Report& report) { return report.value; });
}

std::vector<std::int64_t> TensorGroup::meet(const std::string& call,
                                            c10::function_ref<void(const CallScope&)> collective,
                                            std::int64_t value) {
  try {
    return exchange(call, collective, value);
  } catch (const StepAbortedError&) {
    if (!is_in_pipeline_) {
      Step::automatic()->abort_all();
    }
    throw;
  }
}

void TensorGroup::begin_forward(const std::vector<at::Tensor>& inputs, c10::Device device,
                                bool is_training) {
  Step::automatic()->await_failed_passes();
  reset();
  for (const at::Tensor& input : inputs) {
    if (input.is_floating_point()) {
      continue;  // It may be split, as a cache of keys is. If not, a layer will compare it.
    }
    expect_equal(input,
                 "they have different batches. Choose and shuffle the data by the data-parallel "
                 "rank, so that all ranks of a tensor-parallel group get the same.");
  }
  std::uint64_t hash = 0;
  for (const at::Tensor& state : random_state(device)) {
    hash += checksum(state);
  }
  const std::vector<std::int64_t> hashes =
      meet(is_training ? "the start of forward in training mode" : "the start of forward", nullptr,
           static_cast<std::int64_t>(hash));
  if (std::ranges::count(hashes, hashes.front()) != std::ssize(hashes)) {
    share_random_state(*comm_, device);
  }
}

void TensorGroup::check_buffer(const std::string& name, const at::Tensor& buffer) {
  sketch_.add(buffer);
  problem_ =
      "a checkpoint, or an aborted step, would give all of them rank 0's values. For a vector with "
      "an entry for each head, use a frozen parameter, and give it the style colwise in the plan.";
  meet("the buffer " + name);
}

void TensorGroup::abort_forward() const {
  // A failure in backward aborts the step by itself, and a pipeline catches its stages' exceptions.
  if (current_task() == kNoTask && !is_in_pipeline_) {
    Step::automatic()->abort_all();
  }
}

void TensorGroup::enter_backward() {
  if (!is_in_pipeline_) {
    Step::automatic()->enter_pass(*this, PassKind::Local);
  }
}

void TensorGroup::end_pass() {
  exchange("the end of backward", nullptr, 0);
  ++passes_;
  ended_task_ = current_task();
  if (!after_pass_.empty()) {
    at_end_of_task([self = self_.lock()] {
      std::erase_if(self->after_pass_, [](const auto& action) { return !action(); });
    });
  }
}

void TensorGroup::announce_abort() noexcept {
  if (is_in_pipeline_) {
    return;  // The pipeline hears of the exception too.
  }
  try {
    reset();
    ++aborts_;
    meetings_ = 0;  // The ranks may have got to different meetings.
    if (std::exchange(heard_abort_, false)) {
      return;
    }
    const bool is_late = current_task() != kNoTask && current_task() == ended_task_;
    const Report own{.abort = is_late ? Report::Abort::Late : Report::Abort::Early};
    comm_->start(kMeeting, [own](const CallScope& scope) {
      Report::check_late_aborts(all_gather_value(scope, own), *scope.info().job);
    });
  } catch (const std::exception& error) {
    Job& job = comm_->job();
    job.give_up(Fault::Peer, text("Rank ", job.rank(), " failed to abort a step: ", error.what()));
  }
}

bool TensorGroup::stop_in_pipeline() {
  const bool has_heard = heard_abort_;
  if (std::exchange(is_in_pipeline_, false)) {
    announce_abort();
  }
  return has_heard;
}

void TensorGroup::end_in_pipeline() {
  try {
    if (is_in_pipeline_) {
      exchange("the end of a pipeline's call", nullptr, 0);
      ++passes_;
    }
  } catch (const StepAbortedError&) {
    stop_in_pipeline();  // The rank that has thrown reports it.
  }
  is_in_pipeline_ = false;
}

void share_buffers(Communicator& comm, const std::vector<at::Tensor>& buffers) {
  comm.run("the broadcast of buffers", [&](const CallScope& scope) {
    const std::vector<std::uint32_t> sizes = all_gather_value(scope, fingerprint(buffers));
    if (std::ranges::count(sizes, sizes.front()) == std::ssize(sizes)) {
      broadcast_tensors(scope, buffers, 0);
    }
  });
}

}  // namespace isograd
