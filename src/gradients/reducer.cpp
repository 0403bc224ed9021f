#include "gradients/reducer.h"

#include <ATen/Parallel.h>
#include <ATen/ops/full.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <isograd/error.h>

#include <algorithm>
#include <unordered_set>

#include "base/text.h"
#include "device/workers.h"
#include "gradients/replicas.h"

namespace isograd {
namespace {

using Claim = Ballot::Claim;

constexpr const char* kClosing = "the exchange at the end of backward()";
constexpr const char* kSameModel = "Build the same model, with the same options, on every rank.";

/// Thrown by all ranks at the same point, so that they stay in step.
class RefusedStep : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Fails the job without throwing, for a rank that can no longer keep in step with the others.
void give_up(Job& job, const char* action, const std::exception& cause) noexcept {
  try {
    job.fail(Fault::Peer, text("Rank ", job.rank(), " failed ", action, ": ", cause.what()));
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the job keeps the error.
  }
}

ReducerOptions checked(const ReducerOptions& options) {
  if (options.bucket_bytes <= 0) {
    throw UsageError(
        text("The bucket size is ", options.bucket_bytes, " bytes, but must be positive."));
  }
  return options;
}

std::string describe(const ReducerOptions& options) {
  return text(std::boolalpha, "the options bucket_bytes=", options.bucket_bytes,
              " broadcast_buffers=", options.broadcast_buffers,
              " overlap=", options.overlap ? text(std::boolalpha, *options.overlap) : "automatic",
              options.share_initial_parameters ? "" : " init_sync=false",
              options.share_initial_buffers ? "" : " and unshared initial buffers");
}

/// Shared memory moves data with the CPU, so overlap gains nothing without a core to do it on.
bool overlap_pays(const Session& session, const Channel& channel) {
  const auto cores_wanted = std::ssize(channel.job().neighbours()) * (at::get_num_threads() + 1);
  const at::Tensor pays =
      at::full({}, channel.transport_name() != "shm" || cores_wanted <= channel.job().host_cores(),
               at::kBool);
  session.perform(Operation::all_reduce(pays, ReduceOp::Min));
  return session.team().size() > 1 && pays.item<bool>();
}

bool trainable(const std::vector<at::Tensor>& parameters) {
  return std::ranges::any_of(parameters, &at::Tensor::requires_grad);
}

std::string names_of(const Team& team, std::vector<int> ranks) {
  for (int& rank : ranks) {
    rank = team.members[rank];
  }
  return rank_list(ranks);
}

}  // namespace

std::shared_ptr<Reducer> Reducer::create(std::unique_ptr<Model> model, Parent parent,
                                         const ReducerOptions& options) {
  auto reducer = std::make_shared<Reducer>(Key(), std::move(model), std::move(parent), options);
  note_training_thread();
  reducer->self_ = reducer;
  reducer->take_over();
  reducer->enrolment_.emplace(reducer);
  reducer->hooks_.emplace(reducer->census_.parameters(), static_cast<GradientListener&>(*reducer));
  return reducer;
}

Reducer::Reducer(Key /*unused*/, std::unique_ptr<Model> model, Parent parent,
                 const ReducerOptions& options)
    : model_(std::move(model)),
      options_(checked(options)),
      census_(*model_),
      parent_(std::move(parent)) {}

void Reducer::take_over() {
  std::unordered_set<const c10::TensorImpl*> own;
  for (const at::Tensor& parameter : census_.parameters()) {
    own.insert(parameter.unsafeGetTensorImpl());
  }
  const auto is_own = [&](const at::Tensor& tensor) {
    return own.contains(tensor.unsafeGetTensorImpl());
  };
  // Models may share frozen weights, as a generator and its critic may share an embedding.
  const auto is_contested = [&](const at::Tensor& tensor) {
    return tensor.requires_grad() && is_own(tensor);
  };
  std::vector<std::shared_ptr<Reducer>> replaced;
  for (const auto& listener : Enrolment::listeners()) {
    const auto other = std::dynamic_pointer_cast<Reducer>(listener);
    if (!other) {
      continue;
    }
    const std::vector<at::Tensor>& theirs = other->census_.parameters();
    if (!theirs.empty() && std::ranges::all_of(theirs, is_own)) {
      replaced.push_back(other);
    } else if (const auto shared = std::ranges::find_if(theirs, is_contested);
               shared != theirs.end()) {
      throw UsageError(text("Another parallel model already has this parameter, as ",
                            other->census_.name(shared - theirs.begin()),
                            ". Destroy that wrapper first, or wrap one module that holds both."));
    }
  }
  for (const auto& other : replaced) {
    other->hooks_.reset();
    other->enrolment_.reset();
  }
}

void Reducer::check_not_retired() const {
  if (!enrolment_) {
    throw UsageError("This model has been wrapped again. Use the newer wrapper.");
  }
}

void Reducer::connect() {
  if (flow_) {
    return;
  }
  channel_ = parent_()->duplicate();
  weighting_.set_ranks(channel_->team().size());
  std::vector<std::string> lines = describe_parameters(census_);
  if (options_.broadcast_buffers || options_.share_initial_buffers) {
    std::ranges::move(describe_buffers(*model_), std::back_inserter(lines));
  }
  channel_->run("the comparison of the models", [&](const Session& session) {
    require_equal(session, {describe(options_)}, kSameModel);
    require_equal(session, lines, kSameModel);
    cpu_overlap_pays_ = overlap_pays(session, *channel_);
  });
  if (options_.share_initial_parameters) {
    broadcast(census_.parameters(), 0);
  }
  if (options_.share_initial_buffers) {
    broadcast(model_->tensors().buffers, 0);
  }
  if (has_streams(census_.device())) {
    // The first forward pass may use any stream.
    finish(current_stream(census_.device()), Safeguard::Result);
    channel_->job().status().check();
  }
  start_flow();
  parent_ = nullptr;
}

const Channel& Reducer::channel() {
  connect();
  return *channel_;
}

void Reducer::start_flow() {
  using Storage = GradientStore::Storage;
  const c10::Device device = census_.device();
  const bool pays = has_streams(device) ? channel_->team().size() > 1 : cpu_overlap_pays_;
  flow_.emplace(
      census_.parameters(), *channel_,
      GradientFlow::Options{
          .bucket_bytes = options_.bucket_bytes,
          // A lazy device has computed nothing while backward runs.
          .overlap = options_.overlap.value_or(pays) && !is_lazy(device),
          .storage = options_.gradient_as_bucket_view ? Storage::BucketViews : Storage::Copies});
  if (bucket_hook_) {
    flow_->set_hook(bucket_hook_);
  }
}

void Reducer::broadcast(const std::vector<at::Tensor>& tensors, int root) {
  channel_->run("the broadcast of the model",
                [&](const Session& session) { broadcast_tensors(session, tensors, root); });
}

void Reducer::end_join(bool ran_to_the_end) {
  const std::scoped_lock lock(mutex_);
  connect();
  const at::Tensor root = at::full({}, ran_to_the_end ? channel_->team().rank : 0, at::kInt);
  channel_->run("the end of join", [&](const Session& session) {
    session.perform(Operation::all_reduce(root, ReduceOp::Max));
  });
  broadcast(census_.parameters(), root.item<int>());
  if (options_.broadcast_buffers) {
    broadcast(model_->tensors().buffers, root.item<int>());
  }
  if (!ran_to_the_end) {
    drop_step();
  }
}

void Reducer::count_samples(std::int64_t count) {
  check_not_retired();
  if (count < 0) {
    throw UsageError(text("count_samples got ", count, ", but a count cannot be negative."));
  }
  if (bucket_hook_) {
    throw UsageError(
        "count_samples cannot be used with a communication hook, which divides for itself.");
  }
  counts_samples_ = true;
  weighting_.declare(count);
}

void Reducer::set_bucket_hook(BucketHook hook) {
  if (bucket_hook_ || counts_samples_) {
    throw UsageError(bucket_hook_ ? "A communication hook is already registered."
                                  : "A communication hook divides for itself, so it cannot be used "
                                    "with count_samples.");
  }
  bucket_hook_ = std::move(hook);
  if (flow_) {
    flow_->set_hook(bucket_hook_);
  }
}

void Reducer::set_step_wrapper(std::function<void(const std::function<void()>&)> wrapper) {
  step_wrapper_ = std::move(wrapper);
}

void Reducer::track(const at::Tensor& output, Forward forward) {
  check_not_retired();
  note_training_thread();
  when_backward_reaches(output, [weak = self_, forward] {
    const auto self = weak.lock();
    if (!self || !self->enrolment_) {
      return;
    }
    const std::scoped_lock lock(self->mutex_);
    // A frozen model, such as the discriminator in a generator's step, has nothing to exchange.
    if (trainable(self->census_.parameters()) || trainable(self->model_->tensors().parameters)) {
      self->enter_pass(forward);
    }
  });
}

void Reducer::inspect_model() {
  ModelLists<at::Tensor> tensors = model_->tensors();
  model_changed_ = model_changed_ || !census_.matches(tensors.parameters);
  if (options_.broadcast_buffers) {
    buffers_ = std::move(tensors.buffers);
  }
}

GradientFlow::Pace Reducer::pace() const {
  // Ranks may fill the buckets of two reducers in different orders, but must launch them in one.
  // Reducers close from the oldest on, so only the oldest can launch before its turn.
  const DeviceLink* link = channel_->device_link();
  if (link != nullptr && link->communicator() != nullptr && flow_->has_early_buckets()) {
    if (step_opens_with_a_launch_) {
      return GradientFlow::Pace::AtTheFlush;
    }
    for (const auto& listener : Enrolment::listeners()) {
      const auto* older = dynamic_cast<const Reducer*>(listener.get());
      if (older == this) {
        break;
      }
      if (older != nullptr && has_streams(older->census_.device()) &&
          trainable(older->census_.parameters())) {
        return GradientFlow::Pace::AtTheFlush;
      }
    }
  }
  return GradientFlow::Pace::AsTheyFill;
}

void Reducer::enter_pass(Forward forward) {
  // Before autograd writes to a bucket, which a forked child shares with its parent.
  check_origin(origin_);
  connect();
  enrolment_->follow_current_backward();
  if (!std::exchange(in_pass_, true)) {
    inspect_model();
    hooks_->refresh();
    flow_->begin_pass(pace());
    if (weighting_.begin_pass(census_.parameters())) {
      flow_->include_all();
    }
  }
  if (sync_ && forward == Forward::Synchronised && !flow_->is_open()) {
    flow_->open(blank_ballot(0), weighting_.divisor());
  }
}

void Reducer::before_gradient(std::size_t parameter, const at::Tensor& gradient) {
  const std::scoped_lock lock(mutex_);
  enter_pass(in_pass_ ? Forward::Local : Forward::Synchronised);
  if (!model_changed_) {
    flow_->before_gradient(parameter, gradient);
  }
}

void Reducer::after_gradient(std::size_t parameter) {
  const std::scoped_lock lock(mutex_);
  if (in_pass_ && !model_changed_) {
    const c10::NoGradGuard no_grad;
    flow_->after_gradient(parameter);
  }
}

void Reducer::finish_backward() {
  const std::scoped_lock lock(mutex_);
  if (!std::exchange(in_pass_, false)) {
    return;
  }
  if (!flow_->is_open()) {
    weighting_.end_pass(census_.parameters(), nullptr);
  } else if (step_wrapper_) {
    step_wrapper_([this] { close(); });
  } else {
    close();
  }
}

void Reducer::abort_backward(Clearing clearing) noexcept {
  const std::scoped_lock lock(mutex_);
  if (!flow_) {
    return;
  }
  try {
    if (!flow_->is_open()) {
      flow_->open(blank_ballot(0), weighting_.divisor());
    }
    flow_->flush_anything();
    Ballot ballot = blank_ballot(census_.parameters().size());
    ballot.claim(Claim::Aborted);
    channel_->start(kClosing, [ballot](const Session& session) { ballot.count(session); });
  } catch (const std::exception& error) {
    give_up(channel_->job(), "to abort a step", error);
  }
  drop_step(clearing);
}

void Reducer::drop_step(Clearing clearing) {
  flow_->abort(clearing);
  weighting_.reset();
  in_pass_ = false;
}

bool Reducer::shadow_step() {
  const std::scoped_lock lock(mutex_);
  check_not_retired();
  connect();
  running_ = false;
  const auto resume = c10::make_scope_exit([this] { running_ = true; });
  while (true) {
    inspect_model();
    flow_->clear_stale();
    flow_->begin_pass(pace());
    flow_->open(blank_ballot(0), weighting_.divisor());
    try {
      return close();
    } catch (const StepAbortedError&) {
      enrolment_->abort_the_others();
    }
  }
}

Ballot Reducer::blank_ballot(std::size_t parameters) const {
  Ballot ballot(channel_->team(), parameters);
  if (running_) {
    ballot.claim(Claim::Running);
  }
  weighting_.vote(ballot);
  return ballot;
}

Ballot Reducer::exchange() {
  Ballot ballot = blank_ballot(census_.parameters().size());
  if (model_changed_) {
    ballot.claim(Claim::ModelChanged);
  }
  flow_->vote(ballot);
  ballot.set(Ballot::Total::BufferFingerprint, fingerprint(buffers_));
  channel_->run(kClosing, [&](const Session& session) { ballot.count(session); });
  return ballot;
}

bool Reducer::close() {
  const c10::NoGradGuard no_grad;
  try {
    if (model_changed_) {
      flow_->flush_blanks();
    } else {
      flow_->flush();
    }
    Ballot result = exchange();
    refuse_bad_step(result);
    if (result.any(Claim::ModelChanged)) {
      adopt_changed_model(result);
      result = exchange();
    }
    flow_->complete(result, weighting_.divisor().of(result));
    weighting_.end_pass(census_.parameters(), &result);
    broadcast_buffers(result);
    return result.any(Claim::Running);
  } catch (const StepAbortedError&) {
    drop_step();
    throw;
  } catch (const RefusedStep& refusal) {
    drop_step();
    throw UsageError(refusal.what());
  } catch (const std::exception& error) {
    give_up(channel_->job(), "at the end of backward()", error);
    drop_step();
    throw;
  }
}

void Reducer::refuse_bad_step(const Ballot& result) const {
  const Team& team = channel_->team();
  if (result.any(Claim::Aborted)) {
    throw StepAbortedError(text("The backward pass threw on ",
                                names_of(team, result.ranks(Claim::Aborted)),
                                ". Gradients are cleared on every rank; start the step again."));
  }
  if (result.any(Claim::Counted) && result.any(Claim::Uncounted)) {
    throw RefusedStep(
        text("This step's gradients come from backward passes with count_samples, on ",
             names_of(team, result.ranks(Claim::Counted)), ", and without it, on ",
             names_of(team, result.ranks(Claim::Uncounted)),
             ". Call it before every pass on every rank, with 0 for an empty batch."));
  }
}

void Reducer::adopt_changed_model(const Ballot& result) {
  const bool changed_everywhere =
      std::ssize(result.ranks(Claim::ModelChanged)) == channel_->team().size();
  const bool spoilt = !changed_everywhere && flow_->has_early_buckets();
  Census census(*model_);
  channel_->run("the comparison of the models", [&](const Session& session) {
    require_equal(session, describe_parameters(census), "Change the model alike on every rank.");
    require_equal(session, describe_values(census),
                  "Give a new parameter the same values on every rank, or wrap the model again.");
  });
  census_ = std::move(census);
  hooks_.emplace(census_.parameters(), static_cast<GradientListener&>(*this));
  model_changed_ = false;
  start_flow();
  flow_->include_all();
  if (spoilt) {
    throw StepAbortedError(
        text("A parameter was replaced on ",
             names_of(channel_->team(), result.ranks(Claim::ModelChanged)),
             " alone. Gradients are cleared on every rank; start the step again."));
  }
}

void Reducer::broadcast_buffers(const Ballot& result) {
  const std::vector<at::Tensor> buffers = std::exchange(buffers_, {});
  const std::vector<int> running = result.ranks(Claim::Running);
  const std::int64_t expected = std::int64_t{fingerprint(buffers)} * channel_->team().size();
  if (result.total(Ballot::Total::BufferFingerprint) != expected) {
    const std::vector<std::string> lines = describe_buffers(*model_);
    channel_->run("the comparison of the models", [&](const Session& session) {
      require_equal(session, lines, "Turn broadcast_buffers off if the ranks' buffers may differ.");
    });
  }
  if (!buffers.empty() && !running.empty()) {
    channel_->run("the broadcast of buffers", [&](const Session& session) {
      broadcast_tensors(session, buffers, running.front());
    });
  }
}

}  // namespace isograd
