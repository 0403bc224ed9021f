#include <isograd/tensor_parallel.h>

#include "bindings.h"
#include "comm/agreement.h"
#include "error.h"
#include "gradients/gradient_accessor.h"
#include "gradients/replicas.h"
#include "interpreter.h"
#include "sharding/elementwise.h"
#include "tensor_parallel/split_layer.h"
#include "tensor_parallel/weight_check.h"

namespace isograd::python {
namespace {

using CommunicatorPtr = std::shared_ptr<Communicator>;
using GroupPtr = std::shared_ptr<TensorGroup>;
using OptionalTensor = std::optional<at::Tensor>;

/// Keeps a `LayoutEntry` for Python.
struct Layout {
  LayoutEntry entry;
};

Layout keep(LayoutEntry entry) {
  return {dropped_without_gil(std::move(entry))};
}

/// Collective. Gives all ranks the `tensors` and the random state of rank 0, once it has found that
/// their `lines` are equal.
void start_alike(TensorGroup& group, const std::vector<std::string>& lines,
                 const std::vector<at::Tensor>& tensors, c10::Device device) {
  group.comm()->run(kModelComparison, [&](const CallScope& scope) {
    require_equal(scope, lines, "Give tensor_parallel the same model and plan on every rank.");
    broadcast_tensors(scope, tensors, 0);
  });
  share_random_state(*group.comm(), device);
}

void check_optimizer(const std::string& kind, const py::function& make, c10::Device device) {
  require_elementwise(
      kind, [&](const at::Tensor& parameter) { return [step = make(parameter)] { step(); }; },
      device);
}

void bind_group(py::module_& module) {
  py::class_<TensorGroup, GroupPtr>(module, "TensorGroup")
      .def(py::init([](const CommunicatorPtr& comm) {
        return dropped_without_gil(TensorGroup::of(comm, raise_through_autograd));
      }))
      .def("all_or_none",
           [](TensorGroup& self, const std::string& what, const py::function& action) {
             without_gil([&] {
               all_or_none(*self.comm(), what.c_str(), [&] {
                 const py::gil_scoped_acquire gil;
                 action();
               });
             });
           })
      .def_property_readonly("size",
                             [](const TensorGroup& self) { return self.comm()->info().size(); })
      .def_property_readonly("aborts", &TensorGroup::aborts)
      .def(
          "share_buffers",
          [](TensorGroup& self, const std::vector<at::Tensor>& buffers) {
            share_buffers(*self.comm(), buffers);
          },
          WithoutGil())
      .def("check_buffer", &TensorGroup::check_buffer, WithoutGil())
      .def("start_alike", start_alike, WithoutGil())
      .def("begin_forward", &TensorGroup::begin_forward, WithoutGil())
      .def(
          "abort_forward",
          [](const TensorGroup& self, const std::vector<at::Tensor>& parameters) {
            // A wrapper aborts the step itself, once the exception has left its units.
            if (std::ranges::all_of(parameters, [](const at::Tensor& each) {
                  return layout_of(each).reducers.empty();
                })) {
              self.abort_forward();
            }
          },
          WithoutGil());
}

void bind_layer(py::module_& module) {
  py::class_<SplitLayer, std::shared_ptr<SplitLayer>>(module, "SplitLayer")
      .def(py::init<GroupPtr, std::string, std::optional<std::int64_t>>())
      .def_property_readonly("name", &SplitLayer::name)
      .def_property_readonly("features", &SplitLayer::features)
      .def_property_readonly(
          "own",
          [](const SplitLayer& self) { return std::pair(self.own().begin, self.own().size); })
      .def("check_heads", &SplitLayer::check_heads)
      .def("slice", &SplitLayer::slice)
      .def("describe", [](const SplitLayer& self, const at::Tensor& parameter,
                          std::int64_t dim) { return keep(self.describe(parameter, dim)); })
      .def("gather", &SplitLayer::gather, WithoutGil())
      .def(
          "column_linear",
          [](const SplitLayer& self, const at::Tensor& input, const at::Tensor& weight,
             const OptionalTensor& bias, bool gather_output, bool is_training) {
            return self.column_linear(input, weight, bias.value_or(at::Tensor()), gather_output,
                                      is_training);
          },
          WithoutGil())
      .def(
          "row_linear",
          [](const SplitLayer& self, const at::Tensor& input, const at::Tensor& weight,
             const OptionalTensor& bias, bool split_input) {
            return self.row_linear(input, weight, bias.value_or(at::Tensor()), split_input);
          },
          WithoutGil())
      .def("embed_rows", &SplitLayer::embed_rows, WithoutGil())
      .def("embed_columns", &SplitLayer::embed_columns, WithoutGil())
      .def("share", &SplitLayer::share, WithoutGil())
      .def("share_weight", &SplitLayer::share_weight, WithoutGil());
  py::class_<WeightCheck>(module, "WeightCheck")
      .def(py::init<GroupPtr, std::string, bool>())
      .def("see", &WeightCheck::see, WithoutGil());
}

}  // namespace

void bind_tensor_parallel(py::module_& module) {
  const py::class_<Layout> layout(module, "Layout");
  bind_group(module);
  bind_layer(module);
  module.def("describe_slice", [](const at::Tensor& parameter, const CommunicatorPtr& comm,
                                  std::int64_t dim, std::int64_t offset, std::int64_t full_size) {
    return keep(add_to_layout(parameter, {.split = {{comm, dim, offset, full_size}}}));
  });
  module.def("split_of", [](const at::Tensor& parameter) {
    const std::optional<ParamLayout::DimSplit> split = layout_of(parameter).split;
    return split ? std::optional(std::tuple(split->dim, split->offset, split->full_size))
                 : std::nullopt;
  });
  module.def(
      "agree_on_overflow_of_slices",
      [](const std::vector<at::Tensor>& parameters, const at::Tensor& found_inf) {
        if (const CommunicatorPtr comm = tensor_ranks_of(parameters)) {
          agree_on_overflow(*comm, found_inf);
        }
      },
      WithoutGil());
  module.def("is_managed", [](const at::Tensor& parameter) {
    const ParamLayout layout = layout_of(parameter);
    return layout.pipeline || layout.weights || !layout.reducers.empty() || !layout.states.empty();
  });
  module.def("require_elementwise", check_optimizer);
  module.def(
      "vocab_parallel_cross_entropy",
      [](const at::Tensor& logits, const at::Tensor& target, const CommunicatorPtr& comm,
         std::int64_t ignore_index, int reduction, double smoothing) {
        return vocab_parallel_cross_entropy(
            logits, target, Internals::group(comm),
            {ignore_index, static_cast<at::Reduction::Reduction>(reduction), smoothing});
      },
      WithoutGil());
}

}  // namespace isograd::python
