#include "comm/communicator.h"

#include <isograd/error.h>
#include <isograd/init.h>
#include <pybind11/chrono.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "backend/backend.h"
#include "base/descriptor.h"
#include "base/text.h"
#include "bindings.h"
#include "comm/c10d/device_group.h"
#include "comm/device_link.h"
#include "comm/init.h"
#include "comm/start_job.h"
#include "interpreter.h"

namespace isograd::python {
namespace {

using CommunicatorPtr = std::shared_ptr<Communicator>;

CommunicatorPtr start_from_launcher(std::string address, std::optional<int> rank,
                                    std::optional<int> size, std::optional<Milliseconds> timeout,
                                    bool exact) {
  return dropped_without_gil(
      Internals::comm(init({std::move(address), rank, size, timeout, exact})));
}

CommunicatorPtr start_on_store(const StorePtr& store, int rank, int size,
                               std::optional<Milliseconds> timeout) {
  Settings settings = Settings::from_environment();
  settings.timeout = checked_timeout(timeout.value_or(settings.timeout));
  const RendezvousPoint point{.open = [store](const Deadline&) { return store; },
                              .name = "the process group's store"};
  return dropped_without_gil(start_job(rank, size, point, settings));
}

/// Collective. A store for torch.distributed. Rank 0 serves it on a free port, so it cannot be
/// confused with the store of an earlier job.
StorePtr make_store(Communicator& world) {
  const GroupInfo& info = world.info();
  if (info.size() == 1) {
    return c10::make_intrusive<c10d::HashStore>();
  }
  Job& job = world.job();
  try {
    require_descriptors(info.rank == 0 ? kStoreDescriptors + info.size() : 2, "torch's store");
  } catch (const Error& error) {
    job.fail(Fault::Peer, text("Rank ", job.rank(), " could not start: ", error.what()));
  }
  const ServedStore served =
      info.rank == 0 ? serve_store(job.address(), 0, info.timeout.get()) : ServedStore{};
  const std::string host = job.exchange("store host", info.members, job.address())[0];
  const std::string port = job.exchange("store port", info.members, text(served.port))[0];
  const auto store = std::make_shared<StorePtr>(served.store);
  if (info.rank != 0) {
    set_up_library(info, "torch's store", [=, deadline = Deadline(library_timeout(info))] {
      *store = connect_store(host, static_cast<std::uint16_t>(std::stoi(port)), deadline);
    });
  }
  // Rank 0 must not take the store away before all have connected.
  world.run(Operation::barrier());
  return *store;
}

/// Accelerate and the Trainer look at nothing but torchrun's variables to tell whether a process is
/// one of several. `store` is from `make_store`.
auto environment_for_frameworks(const Communicator& world, const StorePtr& store) {
  const auto* tcp = dynamic_cast<const c10d::TCPStore*>(store.get());
  if (tcp == nullptr) {
    return changes_to_export({});
  }
  const Job& job = world.job();
  const int local = local_rank(job);
  return changes_to_export(
      {{"RANK", text(job.rank())},
       {"WORLD_SIZE", text(job.size())},
       {"LOCAL_RANK", text(local)},
       {"LOCAL_WORLD_SIZE", text(std::max<std::size_t>(job.neighbours().size(), local + 1))},
       {"MASTER_ADDR", tcp->getHost()},
       {"MASTER_PORT", text(tcp->getPort())}});
}

/// Puts a watchdog on a process group that torch has made over the communicator's ranks, such as
/// NCCL's.
struct GuardedBackend {
  GuardedBackend(const Communicator& comm, BackendPtr backend)
      : job(comm.context().job), watchdog(comm.info(), std::move(backend), /*factory=*/nullptr) {
    request_launch_order();
  }

  std::shared_ptr<Job> job;
  Watchdog watchdog;
};

}  // namespace

void bind_communicator(py::module_& module) {
  const py::class_<GuardedBackend, std::shared_ptr<GuardedBackend>> guard(module, "Guard");
  py::class_<Communicator, CommunicatorPtr>(module, "Communicator")
      .def_static("from_launcher", start_from_launcher, WithoutGil())
      .def_static("on_store", start_on_store, WithoutGil())
      .def("open_among", open_among, WithoutGil())
      .def("make_store", make_store, WithoutGil())
      .def("environment_for_frameworks", environment_for_frameworks)
      .def("select_device",
           [](const CommunicatorPtr& self) { return select_device(Internals::group(self)); })
      .def(
          "find_shared_device",
          [](const Communicator& self, const std::string& identity) {
            return find_shared_device(self.info(), identity);
          },
          WithoutGil())
      .def("guard",
           [](const Communicator& self, BackendPtr backend) {
             return dropped_without_gil(
                 make_process_local<GuardedBackend>(self, std::move(backend)));
           })
      .def_property_readonly("rank", [](const Communicator& self) { return self.info().rank; })
      .def_property_readonly("size", [](const Communicator& self) { return self.info().size(); })
      .def_property_readonly("timeout",
                             [](const Communicator& self) { return self.info().timeout.get(); })
      .def_property_readonly("transport", &Communicator::transport_name);
}

}  // namespace isograd::python
