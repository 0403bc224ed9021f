#include "backend/backend.h"

#include "bindings.h"

namespace isograd::python {

void bind_backend(py::module_& module) {
  module.def("make_backend",
             [](std::shared_ptr<Communicator> comm) -> c10::intrusive_ptr<c10d::Backend> {
               return c10::make_intrusive<Backend>(std::move(comm));
             });
  module.def("comm_of_backend", [](const c10d::Backend* backend) {
    const auto* ours = dynamic_cast<const Backend*>(backend);
    return ours == nullptr ? nullptr : ours->comm();
  });
}

}  // namespace isograd::python
