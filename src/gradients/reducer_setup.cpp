// How a reducer takes a model over and meets its peers. reducer.cpp has its work in a step.

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <isograd/error.h>

#include <algorithm>
#include <set>
#include <unordered_set>

#include "base/text.h"
#include "comm/agreement.h"
#include "comm/grid.h"
#include "comm/signature.h"
#include "compat/autograd_threads.h"
#include "compat/tensor.h"
#include "gradients/dtype_observer.h"
#include "gradients/reducer.h"
#include "gradients/replicas.h"
#include "job/job.h"

namespace isograd {
namespace {

constexpr const char* kSameModel = "Build the same model, with the same options, on every rank.";

void check_dtype(const char* option, std::optional<at::ScalarType> dtype) {
  if (dtype && dtype != at::kBFloat16 && dtype != at::kHalf && dtype != at::kFloat &&
      dtype != at::kDouble) {
    throw UsageError(text(option, " is ", name_of(*dtype),
                          ", but must be bfloat16, float16, float32 or float64."));
  }
}

ReducerOptions checked(const ReducerOptions& options) {
  if (options.bucket_bytes <= 0) {
    throw UsageError(
        text("The bucket size is ", options.bucket_bytes, " bytes, but must be positive."));
  }
  check_dtype("param_dtype", options.param_dtype);
  check_dtype("reduce_dtype", options.reduce_dtype);
  return options;
}

std::string describe(const ReducerOptions& options) {
  return text(std::boolalpha, "the options bucket_bytes=", options.bucket_bytes,
              " broadcast_buffers=", options.broadcast_buffers,
              " overlap=", options.overlap ? text(std::boolalpha, *options.overlap) : "automatic",
              " check_drift=", options.check_drift, " check_finite=", options.check_finite,
              options.param_dtype ? text(" param_dtype=", name_of(*options.param_dtype)) : "",
              options.reduce_dtype ? text(" reduce_dtype=", name_of(*options.reduce_dtype)) : "",
              options.optimizers.empty() ? "" : " with sharded gradients",
              options.share_initial_parameters ? "" : " init_sync=false",
              options.share_initial_buffers ? "" : " and unshared initial buffers");
}

/// Shared memory moves data with the CPU, so overlap gains nothing without a core to do it on.
bool overlap_pays(const Communicator& comm) {
  const auto cores_wanted = std::ssize(comm.job().neighbours()) * (at::get_num_threads() + 1);
  return comm.info().size() > 1 &&
         (comm.transport_name() != "shm" || cores_wanted <= comm.job().host_cores());
}

}  // namespace

std::shared_ptr<Reducer> Reducer::create(std::unique_ptr<Model> model, Parent parent,
                                         const ReducerOptions& options) {
  auto reducer = std::make_shared<Reducer>(Key(), std::move(model), std::move(parent), options);
  note_training_thread();
  DtypeObserver::report(options.param_dtype);
  DtypeObserver::report(options.reduce_dtype);
  reducer->self_ = reducer;
  reducer->retire_older_reducers();
  reducer->step()->add(reducer);
  reducer->attach();
  return reducer;
}

Reducer::Reducer(Key /*unused*/, std::unique_ptr<Model> model, Parent parent,
                 const ReducerOptions& options)
    : StepParticipant(options.rethrow),
      model_(std::move(model)),
      options_(checked(options)),
      snapshot_(*model_),
      parent_(std::move(parent)),
      has_trained_(std::ranges::any_of(parameters(), &at::Tensor::requires_grad)) {}

void Reducer::retire_older_reducers() {
  std::unordered_set<TensorId> own;
  std::set<std::shared_ptr<Reducer>> others;
  for (const at::Tensor& parameter : parameters()) {
    own.insert(id_of(parameter));
    for (const std::weak_ptr<Reducer>& other : layout_of(parameter).reducers) {
      others.insert(other.lock());
    }
  }
  others.erase(nullptr);
  const auto is_own = [&](const at::Tensor& tensor) { return own.contains(id_of(tensor)); };
  // Models may share frozen weights, as a generator and its critic may share an embedding.
  const auto is_contested = [&](const at::Tensor& tensor) {
    return tensor.requires_grad() && is_own(tensor);
  };
  std::vector<std::shared_ptr<Reducer>> replaced;
  for (const std::shared_ptr<Reducer>& other : others) {
    const std::vector<at::Tensor>& theirs = other->parameters();
    // Some of its parameters may have been replaced since its last step.
    if (std::ranges::all_of(theirs, is_own) ||
        std::ranges::all_of(other->model_->tensors().parameters, is_own)) {
      replaced.push_back(other);
    } else if (const auto shared = std::ranges::find_if(theirs, is_contested);
               shared != theirs.end()) {
      throw UsageError(text("Another parallel model already has this parameter, as ",
                            other->snapshot_.name(shared - theirs.begin()),
                            ". Destroy that wrapper first, or wrap one module that holds both."));
    }
  }
  for (const std::shared_ptr<Reducer>& other : replaced) {
    other->hooks_.reset();
    other->layout_entries_.clear();
    Step::retire(*other);
  }
}

void Reducer::check_not_retired() const {
  if (phase() == StepPhase::Retired) {
    throw UsageError("This model has been wrapped again. Use the newer wrapper.");
  }
}

void Reducer::attach() {
  hooks_.emplace(parameters(), static_cast<GradientListener&>(*this));
  layout_entries_.clear();
  add_to_layouts(
      {.replicas = comm_, .shard_group = hybrid_ ? hybrid_->shards : nullptr, .reducers = {self_}});
}

void Reducer::add_to_layouts(const ParamLayout& facts) {
  for (const at::Tensor& parameter : parameters()) {
    layout_entries_.push_back(add_to_layout(parameter, facts));
  }
}

std::shared_ptr<Communicator> Reducer::comm_of(const at::Tensor& parameter) {
  for (const std::weak_ptr<Reducer>& each : layout_of(parameter).reducers) {
    if (const auto reducer = each.lock()) {
      reducer->connect();
      return reducer->comm_;
    }
  }
  return nullptr;
}

void Reducer::open_communicators() {
  const std::shared_ptr<Communicator> parent = parent_();
  refuse_tensor_ranks(parameters(), *parent, "The data-parallel group");
  if (!options_.replicate_group) {
    comm_ = parent->duplicate();
    return;
  }
  Communicator& copies = *Internals::comm(*options_.replicate_group);
  refuse_tensor_ranks(parameters(), copies, "replicate_group");
  comm_ = grid_of(*parent, &copies, "The optimizer's group and replicate_group");
  hybrid_ = {parent->duplicate(), copies.duplicate()};
}

void Reducer::connect() {
  if (scheduler_) {
    return;
  }
  open_communicators();
  weighting_.set_ranks(comm_->info().size());
  const std::vector<std::string> lines = describe_parameters(snapshot_);
  comm_->run(kModelComparison, [&](const CallScope& scope) {
    require_equal(scope, {describe(options_)}, kSameModel);
    require_equal(scope, lines, kSameModel);
    cpu_overlap_pays_ = holds_on_all_ranks(scope, overlap_pays(*comm_));
    all_launch_early_ = holds_on_all_ranks(scope, could_launch_early());
  });
  if (has_streams(snapshot_.device()) && comm_->info().size() > 1) {
    comm_->link_device(snapshot_.device());
    if (hybrid_) {
      hybrid_->shards->link_device(snapshot_.device());
      hybrid_->copies->link_device(snapshot_.device());
    }
  }
  std::vector<at::Tensor> buffers;
  if (options_.broadcast_buffers || options_.share_initial_buffers) {
    buffers = common_buffers(*comm_, *model_, kSameModel);
  }
  if (options_.share_initial_parameters) {
    broadcast(parameters(), 0);
  }
  if (options_.share_initial_buffers) {
    broadcast(buffers, 0);
  }
  if (has_streams(snapshot_.device())) {
    // The first forward pass may use any stream.
    synchronize(current_stream(snapshot_.device()), Safeguard::Result);
    comm_->job().status().check();
  }
  if (options_.check_drift && comm_->info().size() > 1) {
    drift_.emplace(*comm_, snapshot_, DriftCheck::Subject::WholeWeights);
    if (hybrid_) {
      shard_drift_.emplace(*hybrid_->copies, snapshot_, DriftCheck::Subject::Shards);
    }
  }
  if (options_.check_finite && comm_->info().size() > 1) {
    finite_.emplace(*comm_, snapshot_);
  }
  if (phase() != StepPhase::Retired) {
    add_to_layouts({.replicas = comm_, .shard_group = hybrid_ ? hybrid_->shards : nullptr});
  }
  make_scheduler();
  parent_ = nullptr;
}

void Reducer::rebind(Parent parent) {
  const std::scoped_lock lock(mutex_);
  check_not_retired();
  if (is_sharded()) {
    throw UsageError("A sharded model cannot change its group. Make a new optimizer and wrapper.");
  }
  Step::discard(*this);
  scheduler_.reset();
  drift_.reset();
  finite_.reset();
  snapshot_ = ParameterSnapshot(*model_);
  comm_.reset();
  attach();
  parent_ = std::move(parent);
  connect();
}

const Communicator& Reducer::comm() {
  connect();
  return *comm_;
}

bool Reducer::overlaps() const {
  const c10::Device device = snapshot_.device();
  const bool pays = has_streams(device) ? comm_->info().size() > 1 : cpu_overlap_pays_;
  // A lazy device has computed nothing while backward runs.
  return options_.overlap.value_or(pays) && !is_lazy(device);
}

std::optional<ShardSpec> Reducer::gradient_shards(const at::Tensor& parameter) const {
  const ParamLayout layout = layout_of(parameter);
  for (const auto& optimizer : options_.optimizers) {
    if (const FlatShards* shards = layout.state_of(optimizer.get())) {
      return shards->spec;
    }
  }
  return std::nullopt;
}

void Reducer::follow_new_shards() {
  const std::uint64_t revision = layout_revision();
  if (!is_sharded() || std::exchange(layout_revision_, revision) == revision) {
    return;
  }
  // A rank that aborts or has joined gets here too, and cannot ask the others what they train.
  std::vector<bool> expected;
  bool has_changed = false;
  for (const BucketState::Gradient& planned : scheduler_->state().gradients) {
    const bool is_new = gradient_shards(parameters()[expected.size()]) != planned.shards;
    expected.push_back(is_new || planned.bucket.has_value());
    has_changed |= is_new;
  }
  if (has_changed) {
    make_scheduler(expected);
    scheduler_->adopt_gradients();
  }
}

void Reducer::make_scheduler() {
  const at::Tensor trainable = at::empty({std::ssize(parameters())}, at::kBool);
  bool* const is_trainable = trainable.data_ptr<bool>();
  std::ranges::transform(parameters(), is_trainable, &at::Tensor::requires_grad);
  if (is_sharded()) {
    comm_->run(Operation::all_reduce(trainable, ReduceOp::Max), kGradientReduction);
  }
  make_scheduler(std::vector<bool>(is_trainable, is_trainable + trainable.numel()));
}

void Reducer::make_scheduler(const std::vector<bool>& expected) {
  const auto gradient_of = [&](const at::Tensor& parameter) {
    return BucketState::Gradient{.shards = gradient_shards(parameter)};
  };
  const auto reduce_dtype = options_.reduce_dtype ? options_.reduce_dtype : options_.param_dtype;
  scheduler_.emplace(BucketState{.comm = comm_,
                                 .hybrid = hybrid_,
                                 .parameters = parameters(),
                                 .names = snapshot_.names(),
                                 .overlap = overlaps(),
                                 .gradient_as_bucket_view = options_.gradient_as_bucket_view,
                                 .reduce_dtype = reduce_dtype,
                                 .hook = bucket_hook_,
                                 .finite = finite_ ? &*finite_ : nullptr,
                                 .gradients = c10::fmap(parameters(), gradient_of)},
                     options_.bucket_bytes, expected);
}

void Reducer::set_bucket_hook(BucketHook hook) {
  if (is_sharded()) {
    throw UsageError("A communication hook cannot be used with sharded gradients.");
  }
  if (bucket_hook_ || counts_samples_) {
    throw UsageError(bucket_hook_ ? "A communication hook is already registered."
                                  : "A communication hook divides for itself, so it cannot be used "
                                    "with count_samples.");
  }
  // The commit goes on after an exception, so that this rank still makes the others' calls.
  bucket_hook_ = [this, hook = std::move(hook)](auto&&... arguments) {
    try {
      hook(arguments...);
    } catch (...) {
      hook_error_ = hook_error_ ? hook_error_ : std::current_exception();
    }
  };
  if (scheduler_) {
    scheduler_->set_hook(bucket_hook_);
  }
}

void Reducer::share_buffers() {
  connect();
  broadcast(common_buffers(*comm_, *model_, kSameModel), 0);
}

void Reducer::broadcast(const std::vector<at::Tensor>& tensors, int root) {
  comm_->run("the broadcast of the model",
             [&](const CallScope& scope) { broadcast_tensors(scope, tensors, root); });
}

}  // namespace isograd
