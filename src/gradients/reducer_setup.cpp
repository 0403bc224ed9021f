// How a reducer takes a model over and meets its peers. reducer.cpp has the steps.

#include <ATen/Parallel.h>
#include <ATen/ops/full.h>
#include <isograd/error.h>

#include <algorithm>
#include <unordered_set>

#include "base/text.h"
#include "comm/agreement.h"
#include "compat/autograd_threads.h"
#include "gradients/reducer.h"
#include "gradients/replicas.h"

namespace isograd {
namespace {

constexpr const char* kSameModel = "Build the same model, with the same options, on every rank.";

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
              " check_drift=", options.check_drift, " check_finite=", options.check_finite,
              options.sharding ? " with sharded gradients" : "",
              options.share_initial_parameters ? "" : " init_sync=false",
              options.share_initial_buffers ? "" : " and unshared initial buffers");
}

/// Shared memory moves data with the CPU, so overlap gains nothing without a core to do it on.
bool overlap_pays(const CallScope& scope, const Communicator& comm) {
  const auto cores_wanted = std::ssize(comm.job().neighbours()) * (at::get_num_threads() + 1);
  const at::Tensor pays = at::full(
      {}, comm.transport_name() != "shm" || cores_wanted <= comm.job().host_cores(), at::kBool);
  scope.perform(Operation::all_reduce(pays, ReduceOp::Min));
  return scope.info().size() > 1 && pays.item<bool>();
}

}  // namespace

std::shared_ptr<Reducer> Reducer::create(std::unique_ptr<Model> model, Parent parent,
                                         const ReducerOptions& options) {
  auto reducer = std::make_shared<Reducer>(Key(), std::move(model), std::move(parent), options);
  note_training_thread();
  reducer->self_ = reducer;
  reducer->take_over();
  reducer->enrolment_.emplace(reducer);
  reducer->hooks_.emplace(reducer->snapshot_.parameters(),
                          static_cast<GradientListener&>(*reducer));
  return reducer;
}

Reducer::Reducer(Key /*unused*/, std::unique_ptr<Model> model, Parent parent,
                 const ReducerOptions& options)
    : model_(std::move(model)),
      options_(checked(options)),
      snapshot_(*model_),
      parent_(std::move(parent)) {}

void Reducer::take_over() {
  std::unordered_set<const c10::TensorImpl*> own;
  for (const at::Tensor& parameter : snapshot_.parameters()) {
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
    const std::vector<at::Tensor>& theirs = other->snapshot_.parameters();
    if (!theirs.empty() && std::ranges::all_of(theirs, is_own)) {
      replaced.push_back(other);
    } else if (const auto shared = std::ranges::find_if(theirs, is_contested);
               shared != theirs.end()) {
      throw UsageError(text("Another parallel model already has this parameter, as ",
                            other->snapshot_.name(shared - theirs.begin()),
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
  comm_ = parent_()->duplicate();
  weighting_.set_ranks(comm_->info().size());
  std::vector<std::string> lines = describe_parameters(snapshot_);
  if (options_.broadcast_buffers || options_.share_initial_buffers) {
    std::ranges::move(describe_buffers(*model_), std::back_inserter(lines));
  }
  comm_->run("the comparison of the models", [&](const CallScope& scope) {
    require_equal(scope, {describe(options_)}, kSameModel);
    require_equal(scope, lines, kSameModel);
    cpu_overlap_pays_ = overlap_pays(scope, *comm_);
  });
  if (options_.share_initial_parameters) {
    broadcast(snapshot_.parameters(), 0);
  }
  if (options_.share_initial_buffers) {
    broadcast(model_->tensors().buffers, 0);
  }
  if (has_streams(snapshot_.device())) {
    // The first forward pass may use any stream.
    synchronize(current_stream(snapshot_.device()), Safeguard::Result);
    comm_->job().status().check();
  }
  if (options_.check_drift && comm_->info().size() > 1) {
    drift_.emplace(*comm_, snapshot_);
  }
  if (options_.check_finite && comm_->info().size() > 1) {
    finite_.emplace(*comm_, snapshot_);
  }
  start_flow();
  parent_ = nullptr;
}

const Communicator& Reducer::comm() {
  connect();
  return *comm_;
}

std::shared_ptr<Communicator> Reducer::comm_of(const at::Tensor& parameter) {
  const auto is_it = [&](const at::Tensor& other) { return other.is_same(parameter); };
  for (const auto& listener : Enrolment::listeners()) {
    if (const auto reducer = std::dynamic_pointer_cast<Reducer>(listener);
        reducer && std::ranges::any_of(reducer->snapshot_.parameters(), is_it)) {
      reducer->connect();
      return reducer->comm_;
    }
  }
  return nullptr;
}

bool Reducer::overlaps() const {
  const c10::Device device = snapshot_.device();
  const bool pays = has_streams(device) ? comm_->info().size() > 1 : cpu_overlap_pays_;
  // A lazy device has computed nothing while backward runs.
  return options_.overlap.value_or(pays) && !is_lazy(device);
}

void Reducer::start_flow() {
  using Storage = GradientStore::Storage;
  std::vector<std::optional<ShardSpec>> specs(snapshot_.parameters().size());
  if (const auto& sharding = options_.sharding) {
    edition_ = sharding->edition();
    std::ranges::transform(snapshot_.parameters(), specs.begin(),
                           [&](const at::Tensor& tensor) { return sharding->spec_of(tensor); });
  }
  flow_.emplace(
      snapshot_.parameters(), specs, comm_,
      GradientFlow::Options{
          .bucket_bytes = options_.bucket_bytes,
          .overlap = overlaps(),
          .storage = options_.gradient_as_bucket_view ? Storage::BucketViews : Storage::Copies});
  if (bucket_hook_) {
    flow_->set_hook(bucket_hook_);
  }
}

void Reducer::share_buffers() {
  connect();
  broadcast(model_->tensors().buffers, 0);
}

void Reducer::broadcast(const std::vector<at::Tensor>& tensors, int root) {
  comm_->run("the broadcast of the model",
             [&](const CallScope& scope) { broadcast_tensors(scope, tensors, root); });
}

}  // namespace isograd
