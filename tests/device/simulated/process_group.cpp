// The simulated device's counterpart of NCCL, with its rules:
//
// - A call is a kernel on the current stream, which ends only when the other ranks' are running. If
//   a rank is missing it hangs until the group is aborted.
// - The kernels of one group run in the order of their launch. Those of different groups compete
// for
//   a few places, and start in that order only with NCCL_LAUNCH_ORDER_IMPLICIT=1.
// - An abort waits for the other ranks' aborts.
// - There is no AVG, since it would be slower than a sum.

#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>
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
std::atomic<int> batches{0};
std::atomic<int> places{2};
std::atomic<int> resident{0};
Point last_kernel_start;
std::vector<Point> kernel_ends;

ReduceOp convert(const c10d::ReduceOp& op) {
  const std::map<c10d::ReduceOp::RedOpType, ReduceOp> known{
      {c10d::ReduceOp::SUM, ReduceOp::Sum},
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
  void abort() override {
    *aborted_ = true;
    aborts_.barrier();
  }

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

  // The receiver says that its kernel is running, and only then gets the data.
  void startCoalescing() override { batch_.emplace(); }
  WorkPtr send(Tensors& tensors, int to, int /*tag*/) override {
    batch_.value().emplace_back(
        [to](const Group& wire) { return wire.recv_async(at::empty({1}), to); });
    batch_->emplace_back(
        [data = unowned(tensors[0]), to](const Group& wire) { return wire.send_async(data, to); });
    return nullptr;
  }
  WorkPtr recv(Tensors& tensors, int from, int /*tag*/) override {
    batch_.value().emplace_back(
        [from](const Group& wire) { return wire.send_async(at::ones({1}), from); });
    batch_->emplace_back([data = unowned(tensors[0]), from](const Group& wire) {
      return wire.recv_async(data, from);
    });
    return nullptr;
  }
  WorkPtr endCoalescing() override {
    enqueue_kernel(std::exchange(batch_, std::nullopt).value());
    ++batches;
    return nullptr;
  }

 private:
  static bool succeeded(const Work& work) {
    try {
      return work.done() && (work.wait(), true);
    } catch (const Error&) {
      return false;
    }
  }

  using Start = std::function<Work(const Group&)>;

  WorkPtr launch(const Start& start) {
    enqueue_kernel({start});
    const std::scoped_lock lock(log_mutex);
    log.push_back(number_);
    return nullptr;
  }

  void enqueue_kernel(const std::vector<Start>& parts) {
    TORCH_CHECK(!*aborted_, "The process group was aborted.");
    const c10::StreamId stream = current_stream();
    const std::scoped_lock lock(log_mutex);
    enqueue_wait(stream, last_);
    if (variable("NCCL_LAUNCH_ORDER_IMPLICIT") == "1" && !kernel_ends.empty()) {
      enqueue_wait(stream, last_kernel_start);
      if (std::ssize(kernel_ends) >= places) {
        enqueue_wait(stream, *(kernel_ends.end() - places));
      }
    }
    last_kernel_start = end_of(stream);
    enqueue(stream, [parts, wire = wire_, aborted = aborted_] {
      const auto spin_until = [&](const auto& condition) {
        while (!condition() && !*aborted) {
          std::this_thread::sleep_for(std::chrono::microseconds(200));
        }
      };
      bool is_resident = false;
      spin_until([&] {
        int others = resident;
        return is_resident =
                   others < places && resident.compare_exchange_strong(others, others + 1);
      });
      for (const Start& start : parts) {
        if (!*aborted) {
          spin_until([work = start(wire)] { return succeeded(work); });
        }
      }
      resident -= is_resident ? 1 : 0;
    });
    kernel_ends.push_back(last_ = end_of(stream));
  }

  const Group wire_;
  const Group aborts_ = wire_.split(0, 0);
  const int number_ = groups++;
  const std::shared_ptr<std::atomic<bool>> aborted_ = std::make_shared<std::atomic<bool>>();
  Point last_;
  std::optional<std::vector<Start>> batch_;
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

  void allow_queries_during_capture() const override { allow_queries_on_this_thread(); }
};

const SimulatedFactory kFactory;

}  // namespace

int process_groups() {
  return groups;
}

int transfers() {
  return batches;
}

void set_resident_kernels(int count) {
  places = count;
}

std::vector<int> launches() {
  const std::scoped_lock lock(log_mutex);
  return log;
}

}  // namespace isograd::testing::simulated
