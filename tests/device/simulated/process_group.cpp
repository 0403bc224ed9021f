// The simulated device's counterpart of NCCL. Its calls are kernels on the current stream, run in
// the order of their launch, and hang when a rank is missing until the group is aborted.

#include <isograd/init.h>
#include <unistd.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <atomic>
#include <mutex>
#include <thread>

#include "base/settings.h"
#include "comm/c10d/process_group_factory.h"
#include "device/simulated/device.h"
#include "device/simulated/scheduler.h"
#include "support/ranks.h"

namespace isograd::testing::simulated {
namespace {

std::mutex log_mutex;
std::vector<int> log;
std::atomic<int> groups{0};

ReduceOp convert(const c10d::ReduceOp& op) {
  const std::map<c10d::ReduceOp::RedOpType, ReduceOp> known{
      {c10d::ReduceOp::SUM, ReduceOp::Sum},
      {c10d::ReduceOp::AVG, ReduceOp::Average},
      {c10d::ReduceOp::PRODUCT, ReduceOp::Product},
      {c10d::ReduceOp::MIN, ReduceOp::Min},
      {c10d::ReduceOp::MAX, ReduceOp::Max}};
  return known.at(op.op_);
}

class ProcessGroup final : public c10d::Backend {
 public:
  using Tensors = std::vector<at::Tensor>;
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;

  /// `wire` is a job of its own, which moves the bytes.
  explicit ProcessGroup(Group wire) : Backend(wire.rank(), wire.size()), wire_(std::move(wire)) {}

  // NOLINTNEXTLINE(readability-const-return-type)
  [[nodiscard]] const std::string getBackendName() const override { return "simulated"; }
  c10d::ErrorType getError() override { return c10d::ErrorType::SUCCESS; }
  void abort() override { *aborted_ = true; }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return launch([data = unowned(tensors[0]), options](const Group& wire) {
      return wire.broadcast_async(data, options.rootRank);
    });
  }
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return launch([data = unowned(tensors[0]), op = convert(options.reduceOp)](const Group& wire) {
      return wire.all_reduce_async(data, op);
    });
  }
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return launch([data = unowned(tensors[0]), options](const Group& wire) {
      return wire.reduce_async(data, options.rootRank, convert(options.reduceOp));
    });
  }
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& /*options*/) override {
    return launch([output = unowned(output), input = unowned(input)](const Group& wire) {
      return wire.all_gather_async(output, input);
    });
  }
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    return launch([output = unowned(output), input = unowned(input), options](const Group& wire) {
      return wire.reduce_scatter_async(output, input, convert(options.reduceOp));
    });
  }
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input,
                        std::vector<std::int64_t>& output_splits,
                        std::vector<std::int64_t>& input_splits,
                        const c10d::AllToAllOptions& /*options*/) override {
    return launch([=, output = unowned(output), input = unowned(input)](const Group& wire) {
      return wire.all_to_all_async(output, input, output_splits, input_splits);
    });
  }

 private:
  static bool succeeded(const Work& work) {
    try {
      return work.done() && (work.wait(), true);
    } catch (const Error&) {
      return false;
    }
  }

  WorkPtr launch(const std::function<Work(const Group&)>& start) {
    TORCH_CHECK(!*aborted_, "The process group was aborted.");
    enqueue_wait(current_stream(), last_);
    enqueue(current_stream(), [start, wire = wire_, aborted = aborted_] {
      const Work work = start(wire);
      while (!*aborted && !succeeded(work)) {
        std::this_thread::sleep_for(std::chrono::microseconds(200));
      }
    });
    last_ = end_of(current_stream());
    const std::scoped_lock lock(log_mutex);
    log.push_back(number_);
    return nullptr;
  }

  const Group wire_;
  const int number_ = groups++;
  const std::shared_ptr<std::atomic<bool>> aborted_ = std::make_shared<std::atomic<bool>>();
  Point last_;
};

class SimulatedFactory final : public ProcessGroupFactory {
 public:
  SimulatedFactory() { register_factory(c10::kPrivateUse1, *this); }

  [[nodiscard]] const char* name() const override { return "the simulated process group"; }

  [[nodiscard]] std::string identify(c10::Device /*device*/) const override {
    return variable("SIMULATED_DEVICE").value_or(std::to_string(::getpid()));
  }

  [[nodiscard]] BackendPtr connect(const StorePtr& store, int rank, int size,
                                   c10::Device /*device*/,
                                   Milliseconds /*timeout*/) const override {
    std::optional<ScratchFolder> folder;
    if (rank == 0) {
      store->set("address", "file://" + (folder.emplace().path() / "wire").string());
    }
    return c10::make_intrusive<ProcessGroup>(
        init({.address = store->get_to_str("address"), .rank = rank, .world_size = size}));
  }
};

const SimulatedFactory kFactory;

}  // namespace

std::vector<int> launches() {
  const std::scoped_lock lock(log_mutex);
  return log;
}

}  // namespace isograd::testing::simulated
