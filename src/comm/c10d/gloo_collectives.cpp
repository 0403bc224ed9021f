#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/tensor.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <cstring>
#include <future>

#include "comm/c10d/gloo.h"
#include "compat/thread_state.h"
#include "job/job.h"
#include "trace/span.h"

namespace isograd {
namespace {

/// `tensor`'s memory as bytes, so that Gloo need not support its dtype. The result keeps that
/// memory alive.
at::Tensor bytes_for_gloo(const at::Tensor& tensor) {
  // Gloo's thread is never in inference mode, and could not write to a tensor made in it.
  const c10::InferenceMode ordinary(false);
  return at::from_blob(
      tensor.data_ptr(), {static_cast<std::int64_t>(tensor.nbytes())},
      [storage = tensor.storage()](void*) {}, at::kByte);
}

class GlooTransport final : public Transport {
 public:
  GlooTransport(std::shared_ptr<GlooGroup> group, GlooOptions options)
      : group_(std::move(group)), options_(options), info_(group_->info()), size_(info_.size()) {}

  [[nodiscard]] std::string_view name() const override { return "gloo"; }

  at::Tensor allocate(std::int64_t count, at::ScalarType dtype) override {
    return at::empty({count}, dtype);
  }

  /// Compares the ranks' signatures. Every collective starts with this, because Gloo aborts or
  /// gives garbage if calls differ.
  void barrier(const CollectiveCall& call) override {
    const at::Tensor own = at::empty({sizeof(Signature)}, at::kByte);
    std::memcpy(own.data_ptr(), &call.signature, sizeof(Signature));
    const at::Tensor all = at::empty({size_ * own.numel()}, at::kByte);
    gather_bytes(call, all, own, PeerWatch::Phase::Handshake);
    check_signatures(info_, call,
                     {static_cast<const Signature*>(all.data_ptr()), info_.members.size()});
  }

  void broadcast(const CollectiveCall& call, const at::Tensor& data) override {
    compare_signatures(call);
    if (data.numel() > 0) {
      std::vector<at::Tensor> tensors{bytes_for_gloo(data)};
      await(call, [&] {
        return backend().broadcast(
            tensors, bounded(c10d::BroadcastOptions{.rootRank = call.signature.root}));
      });
    }
  }

  void all_gather(const CollectiveCall& call, const at::Tensor& output,
                  const at::Tensor& input) override {
    compare_signatures(call);
    gather_bytes(call, output, input);
  }

  void all_reduce(const CollectiveCall& call, const at::Tensor& data,
                  Reduction reduction) override {
    compare_signatures(call);
    if (data.numel() == 0) {
      return;
    }
    const at::ScalarType dtype = data.scalar_type();
    const bool is_sum = reduction.op == ReduceOp::Sum || reduction.op == ReduceOp::Average;
    const bool is_wide_float = dtype == at::kFloat || dtype == at::kDouble;
    if (is_sum && (dtype == at::kLong || (is_wide_float && !options_.keeps_rank_order))) {
      std::vector<at::Tensor> tensors{bytes_for_gloo(data).view(dtype)};
      await(call, [&] { return backend().allreduce(tensors, bounded(c10d::AllreduceOptions())); });
      if (reduction.op == ReduceOp::Average) {
        auto* bytes = static_cast<std::byte*>(data.data_ptr());
        reduce_terms({&bytes, 1}, bytes, data.numel(), dtype, reduction);
      }
      return;
    }
    // Gloo would sum narrow floats in 16 bits, drop NaNs, and refuse some dtypes.
    const std::int64_t share = (data.numel() + size_ - 1) / size_;
    std::vector<std::int64_t> counts(size_);
    for (int rank = 0; rank < size_; ++rank) {
      counts[rank] = std::clamp<std::int64_t>(data.numel() - (rank * share), 0, share);
    }
    const at::Tensor own = at::empty({share}, dtype);
    std::memset(own.data_ptr(), 0, own.nbytes());
    const at::Tensor all = at::empty({share * size_}, dtype);
    reduce_shares(call, own, data, counts, reduction);
    gather_bytes(call, all, own);
    std::memcpy(data.data_ptr(), all.data_ptr(), data.nbytes());
  }

  void reduce_scatter(const CollectiveCall& call, const at::Tensor& output, const at::Tensor& input,
                      Counts counts, Reduction reduction) override {
    compare_signatures(call);
    reduce_shares(call, output, input, counts, reduction);
  }

  void all_to_all(const CollectiveCall& call, const at::Tensor& output, const at::Tensor& input,
                  Counts output_counts, Counts input_counts) override {
    compare_signatures(call);
    const std::vector<std::int64_t> ones(size_, 1);
    const at::Tensor sent = at::empty({size_}, at::kLong);
    all_to_all_bytes(call, sent,
                     at::tensor(at::IntArrayRef(input_counts.data(), input_counts.size())), ones,
                     ones);
    for (int rank = 0; rank < size_; ++rank) {
      check_count(info_, call, rank, sent.data_ptr<std::int64_t>()[rank], output_counts[rank]);
    }
    all_to_all_bytes(call, output, input, output_counts, input_counts);
  }

 private:
  c10d::Backend& backend() { return group_->backend(); }

  void compare_signatures(const CollectiveCall& call) {
    if (!options_.caller_compares_signatures) {
      barrier(call);
    }
  }

  template <typename Start>
  void await(const CollectiveCall& call, Start start,
             PeerWatch::Phase phase = PeerWatch::Phase::Data) {
    auto ended = std::make_shared<std::promise<void>>();
    const std::future<void> end = ended->get_future();
    const c10::intrusive_ptr<c10::ivalue::Future> result = [&] {
      // Gloo copies its caller's thread-local state. That may hold Python objects, and Gloo's
      // thread would then need the GIL, even while the interpreter shuts down.
      const BlankThreadState blank;
      return start()->getFuture();
    }();
    result->addCallback([ended](c10::ivalue::Future&) { ended->set_value(); });

    const Span span(Activity::Wait, "wait");
    auto on_failure = c10::make_scope_exit([&] { group_->abort(); });
    await_library(
        info_, end, [&] { return info_.wait_target(call); },
        (info_.parent ? *info_.parent : info_).members, phase);
    try {
      result->value();
    } catch (const std::exception& error) {
      fail_in_library(info_, "Gloo", call.name(), info_.members, error);
    }
    on_failure.release();
  }

  /// With the time-out that ends a call which an abort has missed.
  template <typename Options>
  [[nodiscard]] Options bounded(Options options) const {
    options.timeout = library_timeout(info_);
    return options;
  }

  void gather_bytes(const CollectiveCall& call, const at::Tensor& output, const at::Tensor& input,
                    PeerWatch::Phase phase = PeerWatch::Phase::Data) {
    if (input.numel() > 0) {
      at::Tensor all = bytes_for_gloo(output);
      at::Tensor own = bytes_for_gloo(input);
      await(
          call,
          [&] { return backend()._allgather_base(all, own, bounded(c10d::AllgatherOptions())); },
          phase);
    }
  }

  void all_to_all_bytes(const CollectiveCall& call, const at::Tensor& output,
                        const at::Tensor& input, Counts output_counts, Counts input_counts) {
    // Gloo wants an address even for no bytes.
    const auto bytes = [](const at::Tensor& tensor) {
      return tensor.numel() > 0 ? bytes_for_gloo(tensor)
                                : at::empty({1}, at::kByte).narrow(0, 0, 0);
    };
    at::Tensor received = bytes(output);
    at::Tensor sent = bytes(input);
    auto received_bytes = in_bytes(output_counts, output.element_size());
    auto sent_bytes = in_bytes(input_counts, input.element_size());
    await(call, [&] {
      return backend().alltoall_base(received, sent, received_bytes, sent_bytes,
                                     bounded(c10d::AllToAllOptions()));
    });
  }

  /// A reduce-scatter in rank order: an all-to-all of the shares, and then a local reduction. It
  /// moves half as much as an all-reduce.
  void reduce_shares(const CollectiveCall& call, const at::Tensor& output, const at::Tensor& input,
                     Counts counts, Reduction reduction) {
    const std::int64_t own = counts[info_.rank];
    const at::Tensor shares = at::empty({own * size_}, input.scalar_type());
    all_to_all_bytes(call, shares, input, std::vector<std::int64_t>(size_, own), counts);
    std::vector<const std::byte*> terms(size_);
    for (int rank = 0; rank < size_; ++rank) {
      terms[rank] =
          static_cast<std::byte*>(shares.data_ptr()) + (rank * own * input.element_size());
    }
    reduce_terms(terms, static_cast<std::byte*>(output.data_ptr()), own, input.scalar_type(),
                 reduction);
  }

  const std::shared_ptr<GlooGroup> group_;
  const GlooOptions options_;
  const GroupInfo& info_;
  const int size_;
};

}  // namespace

std::unique_ptr<Transport> make_gloo_transport(std::shared_ptr<GlooGroup> group,
                                               GlooOptions options) {
  return std::make_unique<GlooTransport>(std::move(group), options);
}

}  // namespace isograd
