#include <isograd/checkpoint.h>
#include <isograd/error.h>
#include <torch/csrc/autograd/python_variable.h>

#include "bindings.h"
#include "checkpoint/load.h"
#include "checkpoint/safetensors_reader.h"
#include "checkpoint/save.h"
#include "checkpoint/save_pretrained.h"
#include "checkpoint/state_keeper.h"
#include "comm/communicator.h"
#include "interpreter.h"
#include "pipeline/executor.h"
#include "python_optimizer.h"
#include "values.h"

namespace isograd::python {
namespace {

using checkpoint::BackgroundSave;
using checkpoint::ModelEntry;
using checkpoint::SafetensorsReader;
using checkpoint::StepFolders;
using checkpoint::TrainingState;
/// The group that was given, the pipeline and the elastic trainer, any of which may be null.
using Participants = std::tuple<std::shared_ptr<Communicator>, std::shared_ptr<Executor>,
                                std::shared_ptr<checkpoint::StateKeeper>>;

bool is_extra_state(const std::string& name) {
  return name == "_extra_state" || name.ends_with("._extra_state");
}

/// Converts `object`. An error is kept in `training` and thrown later, when the other ranks can
/// hear of it.
c10::IValue value_for(TrainingState& training, py::handle object, const std::string& name) {
  try {
    return to_value(object, name, from_numpy);
  } catch (const std::exception&) {
    training.failure = std::current_exception();
    return {};
  }
}

TrainingState training_state_of(const std::optional<py::dict>& entries, const py::object& optimizer,
                                const Participants& ranks) {
  const auto& [group, pipeline, trainer] = ranks;
  TrainingState training{.optimizer = optimizer.is_none() ? nullptr : view_of(optimizer),
                         .given_comm = group,
                         .pipeline = share_description(pipeline),
                         .keeper = trainer};
  if (const auto dist = py::module_::import("torch.distributed");
      dist.attr("is_initialized")().cast<bool>()) {
    training.global_rank = dist.attr("get_rank")().cast<int>();
  }
  if (!entries) {
    return training;
  }
  const py::object parameter = py::module_::import("torch.nn").attr("Parameter");
  training.model.emplace();
  for (const auto& [key, object] : *entries) {
    const auto name = key.cast<std::string>();
    if (is_extra_state(name)) {
      training.model->push_back({name, ModelEntry::Role::Value});
    } else {
      const auto role = py::isinstance(object, parameter) ? ModelEntry::Role::Parameter
                                                          : ModelEntry::Role::Buffer;
      training.model->push_back({name, role, object.cast<at::Tensor>()});
    }
  }
  return training;
}

/// As `training_state_of`, with the values of the modules' extra state.
TrainingState state_to_save(const std::optional<py::dict>& entries, const py::object& optimizer,
                            const Participants& ranks) {
  TrainingState training = training_state_of(entries, optimizer, ranks);
  if (entries) {
    for (ModelEntry& entry : *training.model) {
      if (entry.role == ModelEntry::Role::Value) {
        entry.value = value_for(training, (*entries)[py::str(entry.name)], entry.name);
      }
    }
  }
  return training;
}

/// The arguments of a save, apart from its path.
struct SaveContents {
  SaveContents(const std::optional<py::dict>& entries, const py::object& optimizer,
               const Participants& ranks, const py::object& shared, const py::object& own,
               bool exclude_frozen)
      : training(state_to_save(entries, optimizer, ranks)),
        extra(value_for(training, shared, "extra")),
        rank_state(value_for(training, own, "rank_state")) {
    if (exclude_frozen) {
      training.leave_out(&ModelEntry::is_frozen);
    }
  }

  void save(const std::string& path) const { checkpoint::save(path, training, extra, rank_state); }

  [[nodiscard]] std::shared_ptr<BackgroundSave> save_async(
      const std::string& path, const std::optional<StepFolders>& steps) const {
    return dropped_without_gil(checkpoint::save_async(path, training, extra, rank_state, steps));
  }

  TrainingState training;
  c10::IValue extra;
  c10::IValue rank_state;
};

std::optional<py::bytes> latest_of(const StepFolders& steps,
                                   const std::shared_ptr<Communicator>& comm) {
  std::optional<checkpoint::Path> path;
  without_gil([&] { path = steps.latest(comm); });
  return path ? std::optional(py::bytes(path->native())) : std::nullopt;
}

/// `contents` is a `_Contents` of huggingface/_save.py.
void save_model_folder(const std::string& path, const py::dict& entries, const Participants& ranks,
                       const py::object& contents) {
  TrainingState training = state_to_save(entries, py::none(), ranks);
  if (const py::object failure = contents.attr("failure"); !failure.is_none()) {
    training.failure = std::make_exception_ptr(UsageError(failure.cast<std::string>()));
  }
  checkpoint::ExportedTensors tensors;
  for (const auto& [name, tensor] : contents.attr("tensors").cast<py::dict>()) {
    auto [source, dtype] = tensor.cast<std::pair<std::string, std::string>>();
    tensors[name.cast<std::string>()] = {std::move(source), std::move(dtype)};
  }
  const checkpoint::ModelDescription description{
      .stem = contents.attr("stem").cast<std::string>(),
      .files = contents.attr("files").cast<std::map<std::string, std::string>>(),
      .config = contents.attr("config").cast<std::string>()};
  const auto max_shard_bytes = contents.attr("max_shard_bytes").cast<std::int64_t>();
  without_gil(
      [&] { checkpoint::save_pretrained(path, training, tensors, description, max_shard_bytes); });
}

py::tuple load_checkpoint(const std::string& path, const std::optional<py::dict>& entries,
                          const py::object& optimizer, const Participants& ranks,
                          const py::function& find_misfit) {
  const TrainingState training = training_state_of(entries, optimizer, ranks);
  const auto check_resize = [&](const Fields& resized) {
    const py::gil_scoped_acquire gil;
    return find_misfit(to_dict(resized)).cast<std::optional<std::string>>();
  };
  checkpoint::Loaded loaded;
  without_gil([&] { loaded = checkpoint::load(path, training, check_resize); });
  return py::make_tuple(to_python(loaded.extra), to_dict(loaded.values), to_dict(loaded.resized));
}

py::list rank_states(const std::string& path) {
  std::vector<c10::IValue> states;
  without_gil([&] { states = load_rank_states(path); });
  py::list list;
  for (const c10::IValue& state : states) {
    list.append(to_python(state));
  }
  return list;
}

py::dict tensors_in(const SafetensorsReader& reader) {
  py::dict tensors;
  for (const auto& [name, stored] : reader.tensors()) {
    tensors[py::str(name)] = py::make_tuple(stored.dtype->type, stored.shape);
  }
  return tensors;
}

}  // namespace

void bind_checkpoint(py::module_& module) {
  const py::class_<checkpoint::StateKeeper, std::shared_ptr<checkpoint::StateKeeper>> keeper(
      module, "StateKeeper");
  py::class_<BackgroundSave, std::shared_ptr<BackgroundSave>>(module, "BackgroundSave")
      .def("wait", &BackgroundSave::wait, WithoutGil())
      .def("done", &BackgroundSave::done);
  py::class_<StepFolders>(module, "StepFolders")
      .def(py::init<std::string, std::int64_t>())
      .def("path_of", [](const StepFolders& self,
                         std::int64_t step) { return py::bytes(self.path_of(step).native()); })
      .def("latest", latest_of);
  py::class_<SaveContents>(module, "SaveContents")
      .def(py::init<std::optional<py::dict>, py::object, Participants, py::object, py::object,
                    bool>())
      .def("save", &SaveContents::save, WithoutGil())
      .def("save_async", &SaveContents::save_async, WithoutGil());
  module.def("save_model_folder", save_model_folder);
  module.def("load_checkpoint", load_checkpoint);
  module.def("load_rank_states", rank_states);
  py::class_<SafetensorsReader>(module, "SafetensorsReader")
      .def(py::init([](const py::object& path) {
        const auto name = py::module_::import("os").attr("fsencode")(path).cast<std::string>();
        std::unique_ptr<SafetensorsReader> reader;
        without_gil([&] { reader = std::make_unique<SafetensorsReader>(name); });
        return reader;
      }))
      .def("tensors", tensors_in)
      .def("read",
           [](const SafetensorsReader& self, const std::string& name, std::int64_t begin,
              const at::Tensor& out) { without_gil([&] { self.read(name, begin, out); }); });
}

}  // namespace isograd::python
