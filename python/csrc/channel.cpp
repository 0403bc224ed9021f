#include "comm/channel.h"

#include <isograd/error.h>
#include <isograd/init.h>
#include <pybind11/chrono.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/text.h"
#include "bindings.h"
#include "comm/c10d/watchdog.h"
#include "interpreter.h"

namespace isograd::python {
namespace {

using ChannelPtr = std::shared_ptr<Channel>;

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

ChannelPtr start_from_launcher(std::string address, std::optional<int> rank,
                               std::optional<int> size, std::optional<Milliseconds> timeout,
                               bool exact) {
  return dropped_without_gil(
      Internals::channel(init({std::move(address), rank, size, timeout, exact})));
}

ChannelPtr start_on_store(const StorePtr& store, int rank, int size,
                          std::optional<Milliseconds> timeout) {
  Settings settings = Settings::from_environment();
  settings.timeout = checked(timeout.value_or(settings.timeout));
  const MeetingPoint point{.open = [store](const Deadline&) { return store; },
                           .host = host_of(store),
                           .name = "the process group's store"};
  return dropped_without_gil(Channel::start_job(rank, size, point, settings));
}

ChannelPtr open_among(const Channel& world, const std::string& name, std::vector<int> members,
                      std::optional<Milliseconds> timeout) {
  return dropped_without_gil(Channel::open(world.fabric(), "group " + name, std::move(members),
                                           checked(timeout.value_or(world.team().timeout))));
}

/// Rank 0 serves it on a free port, so it never meets the store of an earlier job.
StorePtr make_store(Channel& world) {
  const Team& team = world.team();
  if (team.size() == 1) {
    return c10::make_intrusive<c10d::HashStore>();
  }
  Job& job = world.job();
  const ServedStore served =
      team.rank == 0 ? serve_store(job.address(), 0, team.timeout) : ServedStore{};
  const std::string host = job.exchange("store host", team.members, job.address())[0];
  const std::string port = job.exchange("store port", team.members, text(served.port))[0];
  StorePtr store = served.store ? served.store
                                : connect_store(host, static_cast<std::uint16_t>(std::stoi(port)),
                                                Deadline(team.timeout));
  // Rank 0 must not take the store away before all have connected.
  world.run(Operation::barrier());
  return store;
}

/// Guards a process group of torch's own over the channel's ranks.
struct Guard {
  Guard(const Channel& channel, BackendPtr backend)
      : job(channel.fabric().job),
        watchdog(channel.team(), std::move(backend), Watchdog::Calls::Unseen) {}

  std::shared_ptr<Job> job;
  Watchdog watchdog;
};

}  // namespace

void bind_channel(py::module_& module) {
  const py::class_<Guard, std::shared_ptr<Guard>> guard(module, "Guard");
  py::class_<Channel, ChannelPtr>(module, "Channel")
      .def_static("from_launcher", start_from_launcher, WithoutGil())
      .def_static("on_store", start_on_store, WithoutGil())
      .def("open_among", open_among, WithoutGil())
      .def("make_store", make_store, WithoutGil())
      .def("select_device",
           [](const ChannelPtr& self) { return select_device(Internals::group(self)); })
      .def(
          "find_shared_device",
          [](const Channel& self, const std::string& identity) {
            return find_shared_device(self.team(), identity);
          },
          WithoutGil())
      .def("guard",
           [](const Channel& self, BackendPtr backend) {
             return dropped_without_gil(make_process_local<Guard>(self, std::move(backend)));
           })
      .def_property_readonly("rank", [](const Channel& self) { return self.team().rank; })
      .def_property_readonly("size", [](const Channel& self) { return self.team().size(); })
      .def_property_readonly("timeout", [](const Channel& self) { return self.team().timeout; })
      .def_property_readonly("transport", &Channel::transport_name);
}

}  // namespace isograd::python
