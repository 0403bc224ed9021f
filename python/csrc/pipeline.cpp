#include <isograd/error.h>

#include "bindings.h"
#include "comm/agreement.h"
#include "interpreter.h"
#include "pipeline/chain.h"
#include "pipeline/executor.h"
#include "sharding/sharded_optimizer_impl.h"

namespace isograd::python {
namespace {

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;
using Layers = std::vector<std::optional<LayerTensors>>;
/// None stands for an undefined tensor.
using OptionalTensors = std::vector<std::optional<at::Tensor>>;
/// The tensors, and the indices of those that are not split.
using FlatBatch = std::pair<OptionalTensors, std::set<std::size_t>>;

Tensors to_tensors(const OptionalTensors& tensors) {
  return c10::fmap(tensors, [](const auto& tensor) { return tensor.value_or(at::Tensor()); });
}

Pipeline::Batch to_batch(const FlatBatch& flat) {
  Pipeline::Batch batch(to_tensors(flat.first));
  batch.whole = flat.second;
  return batch;
}

LayerTensors make_layer(const NamedTensors& parameters, const NamedTensors& buffers,
                        const std::optional<Tensors>& borrowed) {
  const auto tensor = [](const auto& item) { return item.second; };
  const auto name = [](const auto& item) { return item.first; };
  return {{c10::fmap(parameters, tensor), c10::fmap(buffers, tensor)},
          {c10::fmap(parameters, name), c10::fmap(buffers, name)},
          borrowed.has_value(),
          borrowed.value_or(Tensors())};
}

/// `compute` and `loss` must outlive the result, which may be used without the GIL.
Workload workload_of(const FlatBatch& inputs, const FlatBatch& targets, py::handle compute,
                     py::handle loss) {
  Workload workload{to_batch(inputs), to_batch(targets),
                    [compute](int virtual_stage, const Tensors& tensors) {
                      const py::gil_scoped_acquire gil;
                      return to_tensors(compute(virtual_stage, tensors).cast<OptionalTensors>());
                    }};
  if (!loss.is_none()) {
    workload.loss = [loss](const Tensors& outputs, const Tensors& expected) {
      const py::gil_scoped_acquire gil;
      const auto [value, count] =
          loss(outputs, expected).cast<std::pair<at::Tensor, std::optional<std::int64_t>>>();
      return Loss(value, count);
    };
  }
  return workload;
}

/// The entry of `choices` that the string `value` names. Otherwise throws a `UsageError` about
/// `argument`.
template <typename Choice>
Choice choose(const char* argument, const py::object& value,
              std::initializer_list<std::pair<const char*, Choice>> choices) {
  py::list names;
  for (const auto& [name, choice] : choices) {
    if (value.equal(py::str(name))) {
      return choice;
    }
    names.append(name);
  }
  const py::str message("Pipeline got {}={!r}, but takes one of {}.");
  throw UsageError(std::string(message.format(argument, value, py::tuple(names))));
}

void bind_options(py::module_& module) {
  py::class_<PipelineOptions>(module, "PipelineOptions")
      .def(py::init([](std::optional<int> stages, std::optional<int> microbatches,
                       const py::object& schedule, std::optional<int> chunks,
                       const py::object& shared, const py::object& reduction, bool recompute,
                       std::optional<c10::Device> device, std::int64_t bucket_bytes,
                       bool check_drift, bool check_finite) {
        return PipelineOptions{
            .stages = stages,
            .microbatches = microbatches,
            .schedule = choose<Schedule>("schedule", schedule,
                                         {{"1f1b", Schedule::OneForwardOneBackward},
                                          {"gpipe", Schedule::GPipe},
                                          {"interleaved", Schedule::Interleaved}}),
            .chunks = chunks,
            .shared =
                choose<Shared>("shared", shared,
                               {{"replicate", Shared::Replicate}, {"transmit", Shared::Transmit}}),
            .reduction =
                choose<LossReduction>("reduction", reduction,
                                      {{"mean", LossReduction::Mean}, {"sum", LossReduction::Sum}}),
            .recompute = recompute,
            .device = device,
            .bucket_bytes = bucket_bytes,
            .check_drift = check_drift,
            .check_finite = check_finite};
      }))
      // Only tests set it, to reach both paths on any host.
      .def_readwrite("overlap", &PipelineOptions::overlap);
  py::class_<LayerTensors>(module, "LayerTensors").def(py::init(&make_layer));
  py::class_<PipelineTopology>(module, "PipelineTopology")
      .def(py::init<std::shared_ptr<Communicator>, const PipelineOptions&>())
      .def_readonly("stages", &PipelineTopology::stages)
      .def_readonly("replicas", &PipelineTopology::replicas)
      .def_readonly("stage", &PipelineTopology::stage)
      .def_readonly("replica", &PipelineTopology::replica)
      .def_property_readonly("virtual_stages", &PipelineTopology::virtual_stages)
      .def("assign",
           [](const PipelineTopology& self, const Layers& layers, const std::vector<int>& balance) {
             return self.assign(weigh(layers), balance);
           });
}

std::shared_ptr<Executor> make_executor(const PipelineTopology& topology, const py::function& build,
                                        const std::vector<int>& assigned,
                                        const PipelineOptions& options) {
  std::vector<StageTensor> own;
  const py::gil_scoped_release no_gil;
  all_or_none(*topology.world, "build its layers", [&] {
    const py::gil_scoped_acquire gil;
    own = stage_tensors_of(build().cast<Layers>(), assigned, topology);
  });
  return dropped_without_gil(
      std::make_shared<Executor>(topology, std::move(own), assigned, options));
}

}  // namespace

void bind_pipeline(py::module_& module) {
  bind_options(module);
  py::class_<Executor, std::shared_ptr<Executor>>(module, "Executor")
      .def(py::init(&make_executor))
      .def("tensors",
           [](const Executor& self) {
             return c10::fmap(self.description().tensors, [](const StageTensor& each) {
               return std::tuple(each.tensor, each.names, each.is_buffer, each.is_own);
             });
           })
      .def("shard",
           [](Executor& self, const std::shared_ptr<ShardedOptimizerImpl>& optimizer,
              const std::vector<std::pair<py::object, std::vector<std::string>>>& listed,
              std::int64_t keep_bytes) {
             auto units = c10::fmap(listed, [](const auto& entry) {
               return UnitSpec{entry.first.ptr(), entry.second};
             });
             const py::gil_scoped_release no_gil;
             self.shard(optimizer, std::move(units), keep_bytes);
           })
      .def("forward_backward",
           [](Executor& self, const FlatBatch& inputs, const FlatBatch& targets, py::handle compute,
              py::handle loss, double loss_scale) {
             const Workload workload = workload_of(inputs, targets, compute, loss);
             const py::gil_scoped_release no_gil;
             return self.forward_backward(workload, loss_scale);
           })
      .def("evaluate",
           [](Executor& self, const FlatBatch& inputs, const FlatBatch& targets, py::handle compute,
              py::handle loss) {
             const Workload workload = workload_of(inputs, targets, compute, loss);
             const py::gil_scoped_release no_gil;
             return self.evaluate(workload);
           })
      .def("forward",
           [](Executor& self, const FlatBatch& inputs, py::handle compute) {
             const Workload workload = workload_of(inputs, {}, compute, py::none());
             const py::gil_scoped_release no_gil;
             return self.forward(workload);
           })
      .def_property_readonly("overflowed", &Executor::overflowed)
      .def("clip_grad_norm", &Executor::clip_grad_norm, WithoutGil());
}

}  // namespace isograd::python
