#include <pybind11/chrono.h>

#include "base/text.h"
#include "bindings.h"
#include "compat/python_future.h"
#include "interpreter.h"
#include "rpc/start.h"
#include "rpc_values.h"
#include "shared_object.h"

namespace isograd::python {
namespace {

/// The name of the registered function that runs a pickled Python callable with its arguments.
constexpr const char* kPython = "python";

using Timeout = std::optional<Milliseconds>;

/// Gives one of the pool's threads a Python state for its life. Making one for each call would take
/// as long as a small call does.
class ThreadState {
 public:
  ThreadState() : outer_(PyGILState_Ensure()), state_(PyEval_SaveThread()) {}
  ThreadState(const ThreadState&) = delete;
  ThreadState& operator=(const ThreadState&) = delete;
  ~ThreadState() {
    if (!is_exiting()) {
      PyEval_RestoreThread(state_);
      PyGILState_Release(outer_);
    }
  }

 private:
  PyGILState_STATE outer_;
  PyThreadState* state_;
};

/// The answer, still to come, of an `async_execution` function.
struct Promise {
  rpc::FuturePtr future = rpc::detail::make_future();
};

c10::IValue serve(const rpc::Values& arguments) {
  thread_local const ThreadState state;
  const py::gil_scoped_acquire gil;
  py::object outcome;
  try {
    outcome = pickling("serve")(*from_rpc(arguments.front()));
  } catch (const py::error_already_set& error) {
    outcome = pickling("failure")(error.value());
  }
  return py::isinstance<Promise>(outcome) ? c10::IValue(outcome.cast<const Promise&>().future)
                                          : hold(std::move(outcome));
}

/// The error of a future that Python holds. Each reader gets a new Python exception, because one
/// that the future kept would keep alive every frame that it had been raised through.
struct FutureError : std::runtime_error {
  FutureError(const std::string& message, py::object make)
      : std::runtime_error(message), make_exception(share(std::move(make))) {}

  std::shared_ptr<py::object> make_exception;
};

void fail_future(py::handle future, const py::bytes& message, py::object make_exception) {
  const rpc::FuturePtr inner = future_inside(future);
  const auto error = std::make_exception_ptr(FutureError(message, std::move(make_exception)));
  without_gil([&] { inner->setError(error); });
}

void translate_future_error(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const FutureError& error) {
    const py::object exception = (*error.make_exception)();
    PyErr_SetObject(py::type::handle_of(exception).ptr(), exception.ptr());
  }
}

struct PythonCall {
  /// `function` is a callable, or the name of one that a C++ worker has registered.
  PythonCall(int to, py::handle function, const py::tuple& args, py::handle kwargs, Timeout timeout)
      : request{.to = to, .timeout = timeout} {
    if (py::isinstance<py::str>(function)) {
      request.function = function.cast<std::string>();
      for (const py::handle argument : args) {
        arguments.push_back(cpp_argument(argument, text("args[", arguments.size(), "]")));
      }
    } else {
      request.function = kPython;
      request.title = py::str(py::getattr(function, "__name__", py::str("a call")));
      arguments.push_back(pickled(py::make_tuple(function, args, kwargs)));
    }
  }

  rpc::CallRequest request;
  rpc::Values arguments;
};

template <typename Action>
auto on_agent(Action action) {
  const py::gil_scoped_release released;
  return action(*rpc::current_agent());
}

py::object call(int to, py::handle function, const py::tuple& args, py::handle kwargs,
                Timeout timeout) {
  const PythonCall call(to, function, args, kwargs, timeout);
  return from_rpc(
      on_agent([&](rpc::Agent& agent) { return agent.call(call.request, call.arguments); }));
}

void start(int to, py::handle function, const py::tuple& args, py::handle kwargs, Timeout timeout,
           py::object future) {
  const PythonCall call(to, function, args, kwargs, timeout);
  const auto complete = [target = share(std::move(future))](c10::ivalue::Future& done) {
    const py::gil_scoped_acquire gil;
    try {
      pickling("complete")(*target, py::cpp_function([&] { return from_rpc(done.value()); }));
    } catch (py::error_already_set& error) {
      error.discard_as_unraisable("the future of a remote call");
    }
  };
  on_agent(
      [&](rpc::Agent& agent) { agent.start(call.request, call.arguments)->addCallback(complete); });
}

ReferenceHandle create(int to, py::handle function, const py::tuple& args, py::handle kwargs,
                       Timeout timeout) {
  const PythonCall call(to, function, args, kwargs, timeout);
  return {on_agent([&](rpc::Agent& agent) { return agent.create(call.request, call.arguments); })};
}

template <typename Read>
py::object read_without_gil(Read read) {
  c10::IValue value;
  without_gil([&] { value = read(); });
  return from_rpc(value);
}

void bind_reference(py::module_& module) {
  py::class_<ReferenceHandle>(module, "Reference")
      .def(py::init([](py::object value) {
        return ReferenceHandle{rpc::detail::own(hold(std::move(value)))};
      }))
      .def("owner",
           [](const ReferenceHandle& self) {
             const rpc::WorkerInfo owner = rpc::detail::owner_of(*self.reference);
             return std::pair(owner.name, owner.id);
           })
      .def("is_owner", [](const ReferenceHandle& self) { return !!self.reference->value(); })
      .def(
          "is_confirmed",
          [](const ReferenceHandle& self) { return rpc::References::confirm(self.reference); },
          WithoutGil())
      .def("fetch",
           [](const ReferenceHandle& self, Timeout timeout) {
             return read_without_gil([&] { return rpc::detail::fetch(self.reference, timeout); });
           })
      .def("local_value", [](const ReferenceHandle& self) {
        return read_without_gil([&] { return rpc::detail::local_value(*self.reference); });
      });
}

}  // namespace

void bind_rpc(py::module_& module) {
  rpc::detail::define(kPython, 1, serve);
  bind_reference(module);
  py::class_<Promise>(module, "Promise")
      .def(py::init())
      .def("set_result", [](const Promise& self, py::object outcome) {
        const c10::IValue value = hold(std::move(outcome));
        without_gil([&] { self.future->markCompleted(value); });
      });

  // Global, because it is torch's methods that throw the error.
  py::register_exception_translator(translate_future_error);
  module.def("fail_future", fail_future);

  module.def("check_rpc_not_started", rpc::check_not_started);
  module.def(
      "init_rpc",
      [](const std::string& name, const std::shared_ptr<Communicator>& comm, int threads,
         Milliseconds timeout, decltype(rpc::Options::device_maps) device_maps) {
        rpc::start_agent(name, comm, {threads, timeout, std::move(device_maps)});
      },
      WithoutGil());
  module.def(
      "shutdown_rpc",
      [](bool graceful, Milliseconds timeout) { rpc::shutdown({graceful, timeout}); },
      WithoutGil());
  module.def("worker_info", [](const std::string& name) {
    const rpc::WorkerInfo worker = rpc::get_worker_info(name);
    return std::pair(worker.name, worker.id);
  });
  module.def("worker_names", [] { return rpc::current_agent()->names(); });
  module.def("rpc_timeout_ms", [] { return rpc::current_agent()->timeout().count(); });
  module.def("has_device_map", [](int to) { return rpc::current_agent()->has_device_map(to); });
  module.def("worker_id", [](const std::string& name) { return rpc::To(name).id; });
  module.def("rpc_sync", call);
  module.def("rpc_async", start);
  module.def("remote", create);
  module.def("is_recording", [] { return rpc::ObserverScope::current() != nullptr; });
  module.def("count_references", [] { return rpc::current_agent()->references().count(); });
}

}  // namespace isograd::python
