#include "comm/c10d/device_transport.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/view_as_real.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <limits>

#include "comm/c10d/device_group.h"
#include "device/tensors.h"

namespace isograd {
namespace {

/// Converts values to a form in which NCCL gives the result of the host's kernels, and converts
/// that result back.
class Terms {
 public:
  Terms(const at::Tensor& values, Reduction reduction) : reduction_(reduction) {
    data = alias_of(values.is_complex() ? at::view_as_real(alias_of(values)) : values).view({-1});
    if (data.is_floating_point() && data.element_size() < 4) {
      data = data.to(at::kFloat);
    }
    const bool picks = reduction.op == ReduceOp::Min || reduction.op == ReduceOp::Max;
    if (picks && data.is_floating_point()) {
      // NCCL drops a NaN, so each value travels with a flag that wins if it is one.
      const at::Tensor flags = data.isnan().to(data.dtype());
      data = at::stack({data, reduction.op == ReduceOp::Max ? flags : flags.neg()}, 1).view({-1});
      flagged_ = true;
    }
  }

  [[nodiscard]] c10d::ReduceOp op() const {
    switch (reduction_.op) {
      case ReduceOp::Product:
        return c10d::ReduceOp::PRODUCT;
      case ReduceOp::Min:
        return c10d::ReduceOp::MIN;
      case ReduceOp::Max:
        return c10d::ReduceOp::MAX;
      default:
        // Also for an average, because NVLink's switches cannot do NCCL's AVG.
        return c10d::ReduceOp::SUM;
    }
  }

  /// `reduced` is all of the reduced `data`, or a rank's share of it. It may be changed.
  void write(const at::Tensor& output, at::Tensor reduced) const {
    if (flagged_) {
      const at::Tensor pairs = reduced.view({-1, 2});
      reduced = pairs.select(1, 0).masked_fill(pairs.select(1, 1).ne(0),
                                               std::numeric_limits<double>::quiet_NaN());
    }
    if (reduction_.op == ReduceOp::Average && reduction_.divisor != 1) {
      reduced.div_(reduction_.divisor);
    }
    if (reduced.const_data_ptr() != output.const_data_ptr()) {
      const at::Tensor target = alias_of(output);
      alias_of(output.is_complex() ? at::view_as_real(target) : target).view({-1}).copy_(reduced);
    }
  }

  /// Flat. It shares the memory of the values where it can.
  at::Tensor data;

 private:
  Reduction reduction_;
  bool flagged_ = false;
};

class DeviceTransport final : public Transport {
 public:
  DeviceTransport(const GroupInfo& info, DeviceGroup& group) : info_(info), group_(group) {}

  [[nodiscard]] std::string_view name() const override { return group_.name(); }

  at::Tensor allocate(std::int64_t count, at::ScalarType dtype) override {
    return at::empty({count}, at::device(group_.device()).dtype(dtype));
  }

  void barrier(const CollectiveCall& /*call*/) override {}

  void broadcast(const CollectiveCall& call, const at::Tensor& data) override {
    std::vector<at::Tensor> tensors{as_bytes(data)};
    launch<c10d::BroadcastOptions>(call, [&](auto& backend, auto& options) {
      options.rootRank = call.signature.root;
      return backend.broadcast(tensors, options);
    });
  }

  void all_reduce(const CollectiveCall& call, const at::Tensor& data,
                  Reduction reduction) override {
    const Terms terms(data, reduction);
    std::vector<at::Tensor> tensors{terms.data};
    launch<c10d::AllreduceOptions>(call, [&](auto& backend, auto& options) {
      options.reduceOp = terms.op();
      return backend.allreduce(tensors, options);
    });
    terms.write(data, terms.data);
  }

  void all_gather(const CollectiveCall& call, const at::Tensor& output,
                  const at::Tensor& input) override {
    at::Tensor all = as_bytes(output);
    at::Tensor own = as_bytes(input);
    launch<c10d::AllgatherOptions>(call, [&](auto& backend, auto& options) {
      return backend._allgather_base(all, own, options);
    });
  }

  /// The shares are equal, unless the call has a root, which gets everything.
  void reduce_scatter(const CollectiveCall& call, const at::Tensor& output, const at::Tensor& input,
                      Counts /*counts*/, Reduction reduction) override {
    Terms terms(input, reduction);
    if (const int root = call.signature.root; root >= 0) {
      std::vector<at::Tensor> tensors{terms.data.clone()};
      launch<c10d::ReduceOptions>(call, [&](auto& backend, auto& options) {
        options.reduceOp = terms.op();
        options.rootRank = root;
        return backend.reduce(tensors, options);
      });
      if (info_.rank == root) {
        terms.write(output, tensors.front());
      }
      return;
    }
    at::Tensor share = at::empty({terms.data.numel() / info_.size()}, terms.data.options());
    launch<c10d::ReduceScatterOptions>(call, [&](auto& backend, auto& options) {
      options.reduceOp = terms.op();
      return backend._reduce_scatter_base(share, terms.data, options);
    });
    terms.write(output, share);
  }

  void all_to_all(const CollectiveCall& call, const at::Tensor& output, const at::Tensor& input,
                  Counts output_counts, Counts input_counts) override {
    at::Tensor received = as_bytes(output);
    at::Tensor sent = as_bytes(input);
    auto received_bytes = in_bytes(output_counts, output.element_size());
    auto sent_bytes = in_bytes(input_counts, input.element_size());
    launch<c10d::AllToAllOptions>(call, [&](auto& backend, auto& options) {
      return backend.alltoall_base(received, sent, received_bytes, sent_bytes, options);
    });
  }

 private:
  template <typename Options, typename Enqueue>
  void launch(const CollectiveCall& call, Enqueue enqueue) {
    if (call.signature.count == 0) {
      return;
    }
    Options options;
    options.asyncOp = false;
    group_.launch(info_, call, [&](c10d::Backend& backend) { enqueue(backend, options); });
  }

  const GroupInfo& info_;
  DeviceGroup& group_;
};

}  // namespace

std::unique_ptr<Transport> make_device_transport(const GroupInfo& info, DeviceGroup& group) {
  return std::make_unique<DeviceTransport>(info, group);
}

bool device_transport_can_do(const Signature& signature) {
  const ReduceOp op = signature.op;
  if (signature.kind != CollectiveKind::AllReduce && signature.kind != CollectiveKind::Reduce &&
      signature.kind != CollectiveKind::ReduceScatter) {
    return true;
  }
  switch (signature.dtype) {
    case at::kBool:
    case at::kByte:
    case at::kChar:
    case at::kInt:
    case at::kLong:
      return op != ReduceOp::BitAnd && op != ReduceOp::BitOr && op != ReduceOp::BitXor;
    default:
      return c10::isFloatingType(signature.dtype) ||
             (c10::isComplexType(signature.dtype) && op != ReduceOp::Product);
  }
}

}  // namespace isograd
