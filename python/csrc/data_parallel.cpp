#include <isograd/error.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/distributed/c10d/comm.hpp>

#include "base/text.h"
#include "bindings.h"
#include "data_parallel/batch_norm.h"
#include "device/tensors.h"
#include "error.h"
#include "gradients/reducer.h"
#include "interpreter.h"
#include "module_model.h"
#include "sharding/sharded_model.h"
#include "shared_object.h"

namespace isograd::python {
namespace {

using ReducerPtr = std::shared_ptr<Reducer>;

/// Calls into Python from inside backward, so that an exception there keeps its class.
template <typename Action>
auto with_python(Action action) {
  const py::gil_scoped_acquire gil;
  try {
    return action();
  } catch (py::error_already_set& error) {
    error.restore();
    python_error persisted;
    persisted.persist();
    throw std::move(persisted);
  }
}

void set_round_listener(Reducer& reducer, const py::object& callback) {
  if (callback.is_none()) {
    reducer.set_round_listener(nullptr);
  } else {
    reducer.set_round_listener(
        [callback = share(callback)] { with_python([&] { (*callback)(); }); });
  }
}

c10d::GradBucket describe(std::size_t index, std::size_t buckets, Bucket& bucket,
                          const std::vector<at::Tensor>& parameters) {
  std::vector<std::size_t> offsets;
  std::vector<std::size_t> lengths;
  std::vector<c10::IntArrayRef> sizes;
  std::vector<at::Tensor> own;
  for (const BucketPlan::Slot& slot : bucket.plan().slots) {
    offsets.push_back(slot.offset);
    lengths.push_back(slot.count);
    sizes.push_back(parameters[slot.parameter].sizes());
    own.push_back(parameters[slot.parameter]);
  }
  return c10d::GradBucket(index, buckets, alias_of(bucket.flat()), std::move(offsets),
                          std::move(lengths), std::move(sizes), std::move(own), std::nullopt);
}

void set_hook(Reducer& reducer, const py::object& hook) {
  reducer.set_bucket_hook([hook = share(hook)](std::size_t index, std::size_t buckets,
                                               Bucket& bucket,
                                               const std::vector<at::Tensor>& parameters) {
    const at::Tensor result = with_python(
        [&] { return (*hook)(describe(index, buckets, bucket, parameters)).cast<at::Tensor>(); });
    if (result.numel() != bucket.flat().numel()) {
      throw UsageError(text("The communication hook returned ", result.numel(),
                            " elements for a bucket of ", bucket.flat().numel(), "."));
    }
    copy_values(bucket.flat(), result.reshape({-1}).to(bucket.flat().device()));
  });
}

/// As in torch, `no_sync` counts when forward runs, as well as when backward does.
PassKind kind_of_forward(const Reducer& reducer) {
  return reducer.sync() ? PassKind::Sync : PassKind::Local;
}

ReducerPtr make_reducer(const py::object& module, std::set<std::string> ignored,
                        const py::object& find_comm, const ReducerOptions& options) {
  auto model = model_of(module, std::move(ignored));
  auto parent = [find = share(find_comm)] {
    return with_python([&] { return (*find)().cast<std::shared_ptr<Communicator>>(); });
  };
  return dropped_without_gil(Reducer::create(std::move(model), parent, options));
}

ReducerPtr make_sharded_reducer(
    const std::vector<std::shared_ptr<ShardedOptimizerImpl>>& optimizers,
    const std::vector<std::pair<py::object, std::vector<std::string>>>& listed,
    const py::object& module, std::set<std::string> ignored, const ReducerOptions& options) {
  auto model = model_of(module, std::move(ignored), Repeats::Listed);
  const auto modules = c10::fmap(
      listed, [](const auto& entry) { return UnitSpec{entry.first.ptr(), entry.second}; });
  const py::gil_scoped_release no_gil;
  return dropped_without_gil(shard_model(std::move(model), optimizers, modules, options));
}

at::Tensor batch_norm(const std::shared_ptr<Communicator>& comm, const at::Tensor& input,
                      const std::array<std::optional<at::Tensor>, 5>& state,
                      std::optional<double> momentum, double eps) {
  const auto tensor = [&](std::size_t index) { return state.at(index).value_or(at::Tensor()); };
  return train_batch_norm(comm, input,
                          {tensor(0), tensor(1), tensor(2), tensor(3), tensor(4), momentum, eps});
}

}  // namespace

void bind_data_parallel(py::module_& module) {
  py::class_<ReducerOptions>(module, "ReducerOptions")
      .def(py::init([] {
        ReducerOptions options;
        options.rethrow = raise_through_autograd;
        return options;
      }))
      .def_readwrite("bucket_bytes", &ReducerOptions::bucket_bytes)
      .def_readwrite("broadcast_buffers", &ReducerOptions::broadcast_buffers)
      .def_readwrite("gradient_as_bucket_view", &ReducerOptions::gradient_as_bucket_view)
      // Only tests set it, to reach both paths on any host.
      .def_readwrite("overlap", &ReducerOptions::overlap)
      .def_readwrite("check_drift", &ReducerOptions::check_drift)
      .def_readwrite("check_finite", &ReducerOptions::check_finite)
      .def_readwrite("param_dtype", &ReducerOptions::param_dtype)
      .def_readwrite("reduce_dtype", &ReducerOptions::reduce_dtype)
      .def("set_replicate_group",
           [](ReducerOptions& self, std::shared_ptr<Communicator> comm) {
             self.replicate_group = Internals::group(std::move(comm));
           })
      .def_readwrite("share_initial_parameters", &ReducerOptions::share_initial_parameters)
      .def_readwrite("share_initial_buffers", &ReducerOptions::share_initial_buffers);

  py::class_<Reducer, ReducerPtr>(module, "Reducer")
      .def(py::init(&make_reducer))
      .def_static("sharded", make_sharded_reducer)
      .def("connect", &Reducer::connect, WithoutGil())
      .def_property("sync", &Reducer::sync, &Reducer::set_sync)
      .def_property_readonly("transport",
                             [](Reducer& self) { return self.comm().transport_name(); })
      .def("count_samples", &Reducer::count_samples)
      .def("check_joinable", &Reducer::check_joinable)
      .def("set_hook", set_hook)
      .def("set_round_listener", set_round_listener)
      .def("divide_by_all_ranks",
           [](Reducer& self, bool all) {
             self.set_mean(all ? Mean::OverAllRanks : Mean::OverContributingRanks);
           })
      .def("track", [](Reducer& self,
                       const at::Tensor& output) { self.track(output, kind_of_forward(self)); })
      .def("track_loss",
           [](Reducer& self, const at::Tensor& loss) {
             return self.track_loss(loss, kind_of_forward(self));
           })
      .def("follow_resizes", &Reducer::follow_resizes)
      .def("abort_forward", &Reducer::abort_forward, WithoutGil())
      .def("end_step", &Reducer::end_step, WithoutGil())
      .def("share_buffers", &Reducer::share_buffers, WithoutGil())
      .def(
          "shadow", [](Reducer& self) { return self.shadow() == Shadowed::Step; }, WithoutGil())
      .def("end_join", &Reducer::end_join, WithoutGil());

  module.def("train_batch_norm", batch_norm, WithoutGil());
}

}  // namespace isograd::python
