#include "comm/communicator.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <thread>

#include "base/text.h"
#include "base/threads.h"
#include "comm/agreement.h"
#include "comm/call_sequencer.h"
#include "comm/device_router.h"
#include "comm/drain.h"
#include "comm/grid.h"
#include "comm/p2p.h"
#include "comm/transport_selection.h"
#include "device/tensors.h"
#include "job/job.h"
#include "job/wait.h"

namespace isograd {

std::shared_ptr<Communicator> Communicator::open(const JobContext& context, std::string id,
                                                 std::vector<int> members, SharedTimeout timeout) {
  const auto rank = std::ranges::find(members, context.job->rank()) - members.begin();
  GroupInfo info{context.job.get(), std::move(id), std::move(members), static_cast<int>(rank),
                 std::move(timeout)};
  return {new Communicator(context, std::move(info)), [origin = Origin()](Communicator* comm) {
            if (!origin.is_this_process()) {
              return;
            }
            if (Wait::on_background_thread()) {
              // A callback has dropped the last handle, perhaps on a thread that must be joined.
              start_thread([comm] { delete comm; }).detach();
            } else {
              delete comm;
            }
          }};
}

Communicator::Communicator(JobContext context, GroupInfo info)
    : context_(std::move(context)),
      info_(std::make_shared<GroupInfo>(std::move(info))),
      counters_(std::make_unique<CallCounters>(job(), info_->id)) {
  try {
    HostTransports transports = select_transports(context_, info_);
    transport_ = std::move(transports.collectives);
    router_ = std::make_unique<DeviceRouter>(context_, *info_, *transport_);
    p2p_ = std::make_unique<P2P>(context_.job, info_, *counters_, std::move(transports.p2p));
    sequencer_ = std::make_unique<CallSequencer>(context_.job, info_, *counters_);
  } catch (const std::exception& error) {
    // The other ranks may be waiting for this one.
    job().fail(Fault::Peer,
               text("Rank ", job().rank(), " could not set up a group: ", error.what()));
  }
  at_exit_.emplace([this] { drain(); });
}

Communicator::~Communicator() {
  at_exit_.reset();
  drain();
}

void Communicator::drain() {
  std::vector<CompletionPtr> pending = p2p_->take_sends();
  pending.push_back(sequencer_->last_pending());
  drain_calls(job(), pending);
}

std::string_view Communicator::transport_name() const {
  return transport_->name();
}

bool Communicator::reads_in_place() const {
  return info_->size() > 1 && transport_->piecewise() != nullptr;
}

const DeviceLink* Communicator::device_link() const {
  return router_->link();
}

DeviceGroup* Communicator::device_group() const {
  return device_link() != nullptr ? device_link()->group() : nullptr;
}

void Communicator::link_device(c10::Device device) {
  router_->connect(*sequencer_, Operation::all_reduce(at::empty({0}, device), ReduceOp::Sum),
                   "the set-up of a device");
}

NonFiniteDetector* Communicator::detector() const {
  return transport_->detector();
}

at::Tensor Communicator::allocate(std::int64_t count, at::ScalarType dtype) const {
  check_origin(origin_);
  return transport_->allocate(count, dtype);
}

std::shared_ptr<Communicator> Communicator::split(int color, int key) {
  struct Choice {
    int color;
    int key;
  };
  std::vector<Choice> choices;
  const CollectiveCall call = sequencer_->next(nullptr, {.kind = CollectiveKind::SplitGroup});
  sequencer_->run(call, [&] {
    const CallScope scope(*router_, call);
    scope.perform(Operation::barrier(CollectiveKind::SplitGroup));
    choices = all_gather_value(scope, Choice{color, key});
  });

  std::vector<int> members;
  for (int rank = 0; rank < info_->size(); ++rank) {
    if (choices[rank].color == color) {
      members.push_back(rank);
    }
  }
  std::ranges::stable_sort(members, {}, [&](int rank) { return choices[rank].key; });
  for (int& member : members) {
    member = info_->members[member];
  }
  return open(context_, text(info_->id, "/", ++children_, ":", color), members,
              SharedTimeout(info_->timeout.get()));
}

std::shared_ptr<Communicator> Communicator::duplicate() {
  run(Operation::barrier(CollectiveKind::DuplicateGroup));
  return open(context_, text(info_->id, "/", ++children_), info_->members, info_->timeout);
}

std::shared_ptr<Communicator> Communicator::background() {
  const std::scoped_lock lock(kept_mutex_);
  if (!background_) {
    background_ = duplicate();
  }
  return background_;
}

std::shared_ptr<Communicator> Communicator::grid_with(const std::shared_ptr<Communicator>& outer) {
  const std::scoped_lock lock(kept_mutex_);
  std::shared_ptr<Communicator>& grid = grids_[outer];
  if (!grid) {
    grid = grid_of(*this, outer.get());
  }
  return grid;
}

void Communicator::run(const Operation& operation, const char* purpose) {
  // A user's tensor on the wrong device must be refused before the call, where that is not fatal.
  // The library's own calls set the link up as they run.
  if (purpose == nullptr && !operation.device().is_cpu()) {
    router_->connect(*sequencer_, operation, purpose);
  }
  const CollectiveCall call = sequencer_->next(purpose, operation.signature);
  sequencer_->run(call, [&] { router_->perform(operation, call); });
}

CompletionPtr Communicator::start(Operation operation, const char* purpose) {
  check_origin(origin_);
  operation.output = alias_of(operation.output);
  operation.input = alias_of(operation.input);
  if (!operation.device().is_cpu()) {
    return router_->start(*sequencer_, operation, purpose);
  }
  const CollectiveCall call = sequencer_->next(purpose, operation.signature);
  return sequencer_->start(
      call, [this, call, operation = std::move(operation)] { router_->perform(operation, call); });
}

void Communicator::run(const char* purpose, c10::function_ref<void(const CallScope&)> task) {
  const CollectiveCall call = sequencer_->next(purpose);
  sequencer_->run(call, [&] { task(CallScope(*router_, call)); });
}

CompletionPtr Communicator::start(const char* purpose, std::function<void(const CallScope&)> task) {
  const CollectiveCall call = sequencer_->next(purpose);
  return sequencer_->start(
      call, [this, call, task = std::move(task)] { task(CallScope(*router_, call)); });
}

int Communicator::run_transfer(Transfer::Direction direction, const at::Tensor& tensor, int peer,
                               int tag) {
  check_origin(origin_);
  return p2p_->run(direction, tensor, peer, tag);
}

CompletionPtr Communicator::start_transfer(Transfer::Direction direction, const at::Tensor& tensor,
                                           int peer, int tag) {
  check_origin(origin_);
  return p2p_->start(direction, tensor, peer, tag);
}

}  // namespace isograd
