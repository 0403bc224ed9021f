#include "comm/communicator.h"

#include <isograd/error.h>
#include <isograd/init.h>
#include <pybind11/chrono.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/descriptor.h"
#include "base/text.h"
#include "bindings.h"
#include "comm/c10d/watchdog.h"
#include "comm/device_link.h"
#include "comm/start_job.h"
#include "interpreter.h"

namespace isograd::python {
namespace {

using CommunicatorPtr = std::shared_ptr<Communicator>;

std::optional<std::string> host_of(StorePtr store) {
  if (auto* prefixed = dynamic_cast<c10d::PrefixStore*>(store.get())) {
    store = prefixed->getUnderlyingNonPrefixStore();
  }
  const auto* tcp = dynamic_cast<const c10d::TCPStore*>(store.get());
  return tcp == nullptr ? std::nullopt : std::optional(tcp->getHost());
}

Milliseconds checked(Milliseconds timeout) {
  if (timeout <= Milliseconds::zero()) {
    throw UsageError(
        text("The group got a timeout of ", timeout.count(), " ms, but it must be positive."));
  }
  return timeout;
}

CommunicatorPtr start_from_launcher(std::string address, std::optional<int> rank,
                                    std::optional<int> size, std::optional<Milliseconds> timeout,
                                    bool exact) {
  return dropped_without_gil(
      Internals::comm(init({std::move(address), rank, size, timeout, exact})));
}

CommunicatorPtr start_on_store(const StorePtr& store, int rank, int size,
                               std::optional<Milliseconds> timeout) {
  Settings settings = Settings::from_environment();
  settings.timeout = checked(timeout.value_or(settings.timeout));
  const RendezvousPoint point{.open = [store](const Deadline&) { return store; },
                              .host = host_of(store),
                              .name = "the process group's store"};
  return dropped_without_gil(start_job(rank, size, point, settings));
}

CommunicatorPtr open_among(const Communicator& world, const std::string& name,
                           std::vector<int> members, std::optional<Milliseconds> timeout) {
  return dropped_without_gil(Communicator::open(world.context(), "group " + name,
                                                std::move(members),
                                                checked(timeout.value_or(world.info().timeout))));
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
      info.rank == 0 ? serve_store(job.address(), 0, info.timeout) : ServedStore{};
  const std::string host = job.exchange("store host", info.members, job.address())[0];
  const std::string port = job.exchange("store port", info.members, text(served.port))[0];
  StorePtr store = served.store ? served.store
                                : connect_store(host, static_cast<std::uint16_t>(std::stoi(port)),
                                                Deadline(info.timeout));
  // Rank 0 must not take the store away before all have connected.
  world.run(Operation::barrier());
  return store;
}

/// Puts a watchdog on a process group that torch has made over the communicator's ranks, such as
/// NCCL's.
struct GuardedBackend {
  GuardedBackend(const Communicator& comm, BackendPtr backend)
      : job(comm.context().job),
        watchdog(comm.info(), std::move(backend), Watchdog::Calls::Unseen) {}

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
                             [](const Communicator& self) { return self.info().timeout; })
      .def_property_readonly("transport", &Communicator::transport_name);
}

}  // namespace isograd::python
