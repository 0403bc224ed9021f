#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "comm/communicator.h"

namespace isograd::python {

/// Throws a `UsageError` unless `timeout` is positive.
Milliseconds checked_timeout(Milliseconds timeout);

/// Collective over `members`, which are ranks of `parent`'s job. The communicator of the process
/// group that torch calls `name`.
std::shared_ptr<Communicator> open_among(const Communicator& parent, const std::string& name,
                                         std::vector<int> members,
                                         std::optional<Milliseconds> timeout);

/// Serves torch.distributed's calls on CPU tensors with a communicator. A call whose `asyncOp` is
/// false runs on the caller's thread. Thread-safe.
class Backend final : public c10d::Backend {
 public:
  using Tensors = std::vector<at::Tensor>;
  using Lists = std::vector<Tensors>;
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;

  explicit Backend(std::shared_ptr<Communicator> comm);

  /// Throws a `UsageError` after `shutdown`.
  [[nodiscard]] std::shared_ptr<Communicator> comm() const;

  // NOLINTNEXTLINE(readability-const-return-type)
  [[nodiscard]] const std::string getBackendName() const override { return "isograd"; }
  /// Every rank counts from 0, so there is nothing to agree on.
  void setSequenceNumberForGroup() override {}
  std::uint64_t getSequenceNumberForGroup() override { return calls_; }
  void shutdown() override;
  /// Also applies to the wrappers and optimizers that have been made on this group.
  void setTimeout(Milliseconds timeout) override;

  c10::intrusive_ptr<Options> getBackendOptions() override;
  [[nodiscard]] bool supportsSplitting() const override { return true; }
  /// Collective over `ranks`, which are ranks of this group. Null on any other rank.
  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& options) override;

  WorkPtr barrier(const c10d::BarrierOptions& options) override;
  /// Names every rank that is late, whatever `wait_all_ranks` says.
  void monitoredBarrier(const c10d::BarrierOptions& options, bool wait_all_ranks) override;
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override;

  WorkPtr allgather(Lists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override;
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_coalesced(Lists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override;

  WorkPtr gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override;
  /// Only newer releases of LibTorch have this virtual function, so it cannot be marked `override`.
  // NOLINTNEXTLINE(modernize-use-override)
  WorkPtr gather_into_tensor(at::Tensor& output, at::Tensor& input,
                             const c10d::GatherOptions& options);
  WorkPtr scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& options) override;

  WorkPtr reduce_scatter(Tensors& outputs, Lists& inputs,
                         const c10d::ReduceScatterOptions& options) override;
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override;

  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override;
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input,
                        std::vector<std::int64_t>& output_splits,
                        std::vector<std::int64_t>& input_splits,
                        const c10d::AllToAllOptions& options) override;

  WorkPtr send(Tensors& tensors, int to, int tag) override;
  WorkPtr recv(Tensors& tensors, int from, int tag) override;
  WorkPtr recvAnysource(Tensors& tensors, int tag) override;

 private:
  /// Runs or starts a call. `describe` takes the `GroupInfo`, and returns an `Operation` or an
  /// `OperationList`. torch's profiler gets the shapes of `inputs`.
  template <typename CallOptions, typename Describe>
  WorkPtr submit(c10d::OpType type, at::TensorList inputs, Tensors results,
                 const CallOptions& options, Describe describe);
  WorkPtr transfer(c10d::OpType type, const Tensors& tensors, int peer, int tag);

  mutable std::mutex mutex_;
  std::shared_ptr<Communicator> comm_;
  std::atomic<std::uint64_t> calls_{0};
};

}  // namespace isograd::python
