// The first rank of each host is its leader. A collective brings the host's data to the leader
// through shared memory, runs among the leaders over Gloo, and broadcasts the result within each
// host. So each byte crosses the network to a host only once.

#include "comm/layered.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <numeric>

#include "base/text.h"
#include "comm/shm/shm.h"
#include "device/tensors.h"
#include "job/job.h"

namespace isograd {
namespace {

/// The communicator's ranks on each host, in order.
using Hosts = std::vector<std::vector<int>>;

struct HostPosition {
  int host = 0;
  int local_rank = 0;
};

std::vector<HostPosition> positions_of(const Hosts& hosts, int size) {
  std::vector<HostPosition> positions(size);
  for (int host = 0; host < std::ssize(hosts); ++host) {
    for (int local_rank = 0; local_rank < std::ssize(hosts[host]); ++local_rank) {
      positions[hosts[host][local_rank]] = {host, local_rank};
    }
  }
  return positions;
}

/// The call as one layer makes it, with that layer's dtype and root. The user's signatures have
/// already been compared.
CollectiveCall layer_call(CollectiveCall call, at::ScalarType dtype, int root = 0) {
  call.signature.dtype = dtype;
  call.signature.root = root;
  return call;
}

/// The reduction within a host. An average is divided only once, among the leaders.
Reduction partial(Reduction reduction) {
  return {reduction.op == ReduceOp::Average ? ReduceOp::Sum : reduction.op};
}

class LayeredTransport final : public Transport {
 public:
  LayeredTransport(const GroupInfo& info, Hosts hosts, std::unique_ptr<Transport> within,
                   std::unique_ptr<Transport> between, std::unique_ptr<Transport> flat)
      : hosts_(std::move(hosts)),
        positions_(positions_of(hosts_, info.size())),
        own_(positions_[info.rank]),
        within_(std::move(within)),
        between_(std::move(between)),
        flat_(std::move(flat)) {}

  [[nodiscard]] std::string_view name() const override { return "shm+gloo"; }

  at::Tensor allocate(std::int64_t count, at::ScalarType dtype) override {
    return within_->allocate(count, dtype);
  }

  void barrier(const CollectiveCall& call) override {
    within_->barrier(call);
    if (between_) {
      between_->barrier(call);
    }
    within_->barrier(call);
  }

  void broadcast(const CollectiveCall& call, const at::Tensor& data) override {
    barrier(call);
    const HostPosition root = positions_[call.signature.root];
    if (root.host == own_.host) {
      within_->broadcast(layer_call(call, data.scalar_type(), root.local_rank), data);
    }
    if (between_) {
      between_->broadcast(layer_call(call, data.scalar_type(), root.host), data);
    }
    if (root.host != own_.host) {
      broadcast_from_leader(call, data);
    }
  }

  void all_reduce(const CollectiveCall& call, const at::Tensor& data,
                  Reduction reduction) override {
    barrier(call);
    const at::Tensor wide = contiguous_as(data, widened(data.scalar_type()));
    const CollectiveCall sum = layer_call(call, wide.scalar_type());
    within_->all_reduce(sum, wide, partial(reduction));
    if (between_) {
      between_->all_reduce(sum, wide, reduction);
      if (wide.dtype() != data.dtype()) {
        copy_values(data, wide);
      }
    }
    broadcast_from_leader(call, data);
  }

  void reduce_scatter(const CollectiveCall& call, const at::Tensor& output, const at::Tensor& input,
                      Counts counts, Reduction reduction) override {
    barrier(call);
    const at::Tensor terms = contiguous_as(input, widened(input.scalar_type()));
    const CollectiveCall sum = layer_call(call, terms.scalar_type());
    const at::Tensor sums = at::empty({between_ ? terms.numel() : 0}, terms.scalar_type());
    std::vector<std::int64_t> starts(counts.size());
    std::exclusive_scan(counts.begin(), counts.end(), starts.begin(), std::int64_t{0});

    // The leader gets the host's sums, with the parts of each host's ranks side by side.
    std::vector<ByteSpans> parts(hosts_[own_.host].size());
    ByteSpans own;
    std::vector<std::int64_t> host_counts(hosts_.size());
    std::int64_t placed = 0;
    std::int64_t own_start = 0;
    for (int host = 0; host < std::ssize(hosts_); ++host) {
      for (const int rank : hosts_[host]) {
        if (rank == hosts_[own_.host][own_.local_rank]) {
          own_start = host_counts[host];
        }
        if (counts[rank] > 0) {
          parts.front().push_back(span_of(terms, starts[rank], counts[rank]));
          if (between_) {
            own.push_back(span_of(sums, placed, counts[rank]));
          }
        }
        placed += counts[rank];
        host_counts[host] += counts[rank];
      }
    }
    within_->piecewise()->reduce_parts(sum, own, parts, partial(reduction));

    const at::Tensor block = at::empty({host_counts[own_.host]}, terms.scalar_type());
    if (between_) {
      between_->reduce_scatter(sum, block, sums, host_counts, reduction);
    }
    broadcast_from_leader(call, block);
    if (counts[hosts_[own_.host][own_.local_rank]] > 0) {
      copy_values(output, flat_view(block, own_start, output.sizes()));
    }
  }

  void all_gather(const CollectiveCall& call, const at::Tensor& output,
                  const at::Tensor& input) override {
    barrier(call);
    const std::int64_t count = input.numel();
    if (count == 0) {
      return;
    }
    // Gloo gathers blocks of equal size, so each host pads its block to that of the host with the
    // most ranks.
    const std::int64_t ranks_per_host =
        std::ssize(std::ranges::max(hosts_, {}, &std::vector<int>::size));
    const auto slot_of = [&](int rank) {
      return (positions_[rank].host * ranks_per_host) + positions_[rank].local_rank;
    };
    bool is_in_order = std::ssize(positions_) == std::ssize(hosts_) * ranks_per_host;
    for (int rank = 0; rank < std::ssize(positions_); ++rank) {
      is_in_order = is_in_order && slot_of(rank) == rank;
    }
    const at::Tensor block = at::zeros({ranks_per_host * count}, input.scalar_type());
    within_->all_gather(call, block, input);
    const at::Tensor all =
        is_in_order ? output : at::empty({std::ssize(hosts_) * block.numel()}, input.scalar_type());
    if (between_) {
      between_->all_gather(call, all, block);
    }
    broadcast_from_leader(call, all);
    for (int rank = 0; rank < std::ssize(positions_) && !is_in_order; ++rank) {
      copy_values(flat_view(output, rank * count, {count}),
                  flat_view(all, slot_of(rank) * count, {count}));
    }
  }

  void all_to_all(const CollectiveCall& call, const at::Tensor& output, const at::Tensor& input,
                  Counts output_counts, Counts input_counts) override {
    barrier(call);
    flat_->all_to_all(call, output, input, output_counts, input_counts);
  }

 private:
  static ByteSpan span_of(const at::Tensor& tensor, std::int64_t start, std::int64_t count) {
    return {static_cast<std::byte*>(tensor.data_ptr()) + (start * tensor.itemsize()),
            count * tensor.itemsize()};
  }

  /// Gives the host's other ranks the leader's values.
  void broadcast_from_leader(const CollectiveCall& call, const at::Tensor& data) {
    if (hosts_[own_.host].size() > 1) {
      within_->broadcast(layer_call(call, data.scalar_type()), data);
    }
  }

  const Hosts hosts_;
  const std::vector<HostPosition> positions_;
  const HostPosition own_;
  const std::unique_ptr<Transport> within_;
  /// Null except on a leader.
  const std::unique_ptr<Transport> between_;
  const std::unique_ptr<Transport> flat_;
};

Hosts find_hosts(const GroupInfo& info) {
  const auto names =
      info.job->exchange("hosts/" + info.id, info.members, text(info.job->neighbours().front()));
  std::map<std::string, std::size_t> indices;
  Hosts hosts;
  for (int rank = 0; rank < info.size(); ++rank) {
    const std::size_t host = indices.try_emplace(names[rank], hosts.size()).first->second;
    hosts.resize(indices.size());
    hosts[host].push_back(rank);
  }
  return hosts;
}

/// The subgroup of `ranks`, which are ranks of `info` and include this one.
GroupInfo layer_of(const std::shared_ptr<const GroupInfo>& info, const std::string& name,
                   const std::vector<int>& ranks) {
  return {.job = info->job,
          .id = text(info->id, " ", name),
          .members = c10::fmap(ranks, [&](int rank) { return info->members[rank]; }),
          .rank = static_cast<int>(std::ranges::find(ranks, info->rank) - ranks.begin()),
          .timeout = info->timeout,
          .parent = info};
}

}  // namespace

std::unique_ptr<Transport> make_layered_transport(const std::shared_ptr<const GroupInfo>& info,
                                                  std::shared_ptr<GlooGroup> gloo,
                                                  const std::shared_ptr<ShmHost>& host,
                                                  std::size_t chunk_bytes) {
  Hosts hosts = find_hosts(*info);
  if (hosts.size() == 1 || hosts.size() == info->members.size()) {
    return nullptr;
  }
  const HostPosition own = positions_of(hosts, info->size())[info->rank];
  const auto segment = ShmSegment::connect(layer_of(info, text("host ", own.host), hosts[own.host]),
                                           host, chunk_bytes);
  const auto verdicts =
      info->job->exchange("layers/" + info->id, info->members, segment ? "" : "no");
  if (!std::ranges::all_of(verdicts, &std::string::empty)) {
    return nullptr;
  }
  const GlooOptions options{.caller_compares_signatures = true};
  std::unique_ptr<Transport> between;
  if (own.local_rank == 0) {
    const auto leaders = c10::fmap(hosts, [](const std::vector<int>& ranks) { return ranks[0]; });
    between = make_gloo_transport(std::make_shared<GlooGroup>(layer_of(info, "leaders", leaders)),
                                  options);
  }
  return std::make_unique<LayeredTransport>(*info, std::move(hosts), make_shm_transport(segment),
                                            std::move(between),
                                            make_gloo_transport(std::move(gloo), options));
}

}  // namespace isograd
