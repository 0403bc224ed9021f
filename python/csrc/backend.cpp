#include "backend/backend.h"

#include "bindings.h"

namespace isograd::python {

void bind_backend(py::module_& module) {
  module.def("make_backend",
             [](std::shared_ptr<Channel> channel) -> c10::intrusive_ptr<c10d::Backend> {
               return c10::make_intrusive<Backend>(std::move(channel));
             });
  module.def("channel_of_backend", [](const c10d::Backend* backend) {
    const auto* ours = dynamic_cast<const Backend*>(backend);
    return ours == nullptr ? nullptr : ours->channel();
  });
}

}  // namespace isograd::python
