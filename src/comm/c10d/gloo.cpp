#include "comm/c10d/gloo.h"

#include <sched.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include <sstream>

#include "base/network.h"
#include "base/quiet_pipes.h"
#include "base/settings.h"
#include "compat/gloo_abort.h"
#include "job/job.h"

namespace isograd {
namespace {

/// Gloo keeps its store for as long as the group lives, but needs it only to connect. A store that
/// is served takes a dozen file descriptors, and a thread.
class ClosableStore final : public c10d::PrefixStore {
 public:
  explicit ClosableStore(StorePtr store) : PrefixStore("gloo", std::move(store)) {}
  void close() { store_ = c10::make_intrusive<c10d::HashStore>(); }
};

void add_devices(c10d::ProcessGroupGloo::Options& options, const std::string& address) {
  const auto interfaces = variable("GLOO_SOCKET_IFNAME");
  if (!interfaces || is_loopback(address)) {
    options.devices.push_back(c10d::ProcessGroupGloo::createDeviceForHostname(address));
    return;
  }
  std::istringstream names(*interfaces);
  for (std::string name; std::getline(names, name, ',');) {
    options.devices.push_back(c10d::ProcessGroupGloo::createDeviceForInterface(name));
  }
}

}  // namespace

GlooGroup::GlooGroup(GroupInfo info) : info_(std::move(info)) {
  const QuietPipes quiet;
  const auto store = c10::make_intrusive<ClosableStore>(make_group_store(info_, "store"));
  const auto backend = std::make_shared<c10::intrusive_ptr<c10d::Backend>>();
  set_up_library(
      info_, "Gloo", [=, rank = info_.rank, size = info_.size(), address = info_.job->address()] {
        // Gloo's threads inherit this policy. They then preempt nobody when they wake,
        // which is faster where cores are shared.
        // A refusal costs only speed.
        const sched_param priority{};
        ::sched_setscheduler(0, SCHED_BATCH, &priority);
        const auto options = c10d::ProcessGroupGloo::Options::create(kProcessGroupTimeout);
        options->threads = 1;
        add_devices(*options, address);
        *backend = c10::make_intrusive<c10d::ProcessGroupGloo>(store, rank, size, options);
      });
  backend_ = std::move(*backend);
  // Rank 0 may not take its store away while another rank still reads it.
  info_.job->exchange("connected/" + info_.id, info_.members, "");
  store->close();
}

GlooGroup::~GlooGroup() {
  if (info_.job->status().failed()) {
    // Its destructor waits for its calls, and an abort does not end all of them.
    abort();
    abandon(std::move(backend_));
  }
}

void GlooGroup::abort() const {
  abort_gloo(*backend_);
}

}  // namespace isograd
