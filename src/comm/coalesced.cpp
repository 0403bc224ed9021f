#include "comm/coalesced.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <optional>
#include <span>

#include "comm/device_link.h"
#include "comm/range_copy.h"
#include "device/batches.h"
#include "device/streams.h"
#include "device/tensors.h"
#include "trace/meter.h"

namespace isograd {
namespace {

constexpr std::int64_t kBatchBytes = std::int64_t{32} << 20;
/// A larger tensor with one owner travels alone, because every rank's row would be padded to it.
constexpr std::int64_t kLongestPadding = 16384;
/// On an accelerator, the ranges of a tensor with up to so many owners join one multi-tensor copy.
/// For more, listing them takes longer than a kernel of the tensor's own.
constexpr int kMostListedRanges = 32;

std::byte* address_of(const at::Tensor& tensor, std::size_t offset = 0) {
  return tensor.defined() ? static_cast<std::byte*>(tensor.data_ptr()) + offset : nullptr;
}

/// Both ways of sending trust the specs, and so would read or write past a tensor of another size.
void check_sizes(const ShardBatch& batch, const GroupInfo& info) {
  const auto fits = [&](const at::Tensor& tensor, std::int64_t count) {
    return !tensor.defined() || (tensor.numel() == count && (tensor.scalar_type() == batch.dtype ||
                                                             has_streams(batch.device)));
  };
  for (const auto& [spec, whole, own] : batch.shards) {
    TORCH_CHECK(fits(whole, spec.count) && fits(own, spec.range(info.rank).size),
                "A sharded tensor of ", spec.count,
                " elements was resized or converted while in use.");
  }
}

/// A batch as a `PiecewiseTransport` takes it.
struct SpanLists {
  SpanLists(CollectiveKind kind, const ShardBatch& batch, const GroupInfo& info)
      : outline{.signature = {.kind = kind, .dtype = batch.dtype, .count = 0}}, parts(info.size()) {
    check_sizes(batch, info);
    const std::size_t element = c10::elementSize(batch.dtype);
    for (const auto& [spec, whole, own_range] : batch.shards) {
      outline.signature.count += spec.count;
      for (int rank = spec.first; rank < spec.first + spec.owners(); ++rank) {
        const auto [begin, size] = spec.range(rank);
        parts[rank].push_back({address_of(whole, begin * element), size * element});
      }
      if (spec.is_owner(info.rank)) {
        own.push_back({address_of(own_range), parts[info.rank].back().bytes});
      }
      const std::int64_t sent =
          kind == CollectiveKind::AllGather ? spec.range(info.rank).size : spec.count;
      bytes_sent += info.size() > 1 ? sent * static_cast<std::int64_t>(element) : 0;
    }
  }

  Operation outline;
  std::vector<ByteSpans> parts;
  ByteSpans own;
  std::int64_t bytes_sent = 0;
};

}  // namespace

/// A batch as ordinary collectives take it. Works on the current stream.
class PackedBatch {
 public:
  enum class Collective : std::uint8_t { ReduceScatter, AllGather };

  PackedBatch(Collective collective, ShardBatch batch, const GroupInfo& info)
      : collective_(collective), batch_(std::move(batch)), info_(info) {
    check_sizes(batch_, info);
    lay_out();
    const auto options = at::device(batch_.device).dtype(batch_.dtype);
    CopyBatch copies;
    for (FlatBuffer& buffer : buffers_) {
      const std::int64_t rows = buffer.root ? 1 : info.size();
      buffer.rows = collective == Collective::ReduceScatter
                        ? at::zeros({rows, buffer.width}, options)
                        : at::empty({rows, buffer.width}, options);
      buffer.own_row = buffer.root ? buffer.rows : at::empty({buffer.width}, options);
      pair_up(
          buffer, collective == Collective::ReduceScatter ? &TensorShard::whole : &TensorShard::own,
          [&](const at::Tensor& packed, const at::Tensor& given) { copies.add(packed, given); });
    }
    copies.finish();
    for (TensorShard& shard : batch_.shards) {
      (collective == Collective::ReduceScatter ? shard.whole : shard.own).reset();
    }
  }

  PackedBatch(const PackedBatch&) = delete;
  PackedBatch& operator=(const PackedBatch&) = delete;
  ~PackedBatch() {
    for (const FlatBuffer& buffer : buffers_) {
      if (in_use_on_) {
        record_stream(buffer.rows, *in_use_on_);
        record_stream(buffer.own_row, *in_use_on_);
      }
    }
  }

  [[nodiscard]] std::vector<Operation> operations() const {
    std::vector<Operation> operations;
    for (const auto& [places, width, root, rows, own_row] : buffers_) {
      if (collective_ == Collective::ReduceScatter) {
        operations.push_back(
            root ? Operation::reduce(info_, rows, *root, ReduceOp::Average)
                 : Operation::reduce_scatter(info_, own_row, rows, ReduceOp::Average));
      } else {
        operations.push_back(root ? Operation::broadcast(info_, rows, *root)
                                  : Operation::all_gather(info_, rows, own_row));
      }
    }
    return operations;
  }

  /// For operations that have been started on another `stream`. The buffers are kept until
  /// `unpack`, whose stream has waited for that one, and can be reused at once after it. Leaving
  /// them to the allocator would reserve new ones for each call by which the host is ahead of the
  /// device.
  void keep_for(std::optional<c10::Stream> stream) { in_use_on_ = stream; }

  /// After the operations.
  void unpack(double factor = 1) {
    in_use_on_.reset();
    CopyBatch copies;
    for (const FlatBuffer& buffer : buffers_) {
      const at::Tensor& result =
          collective_ == Collective::ReduceScatter ? buffer.own_row : buffer.rows;
      record_stream(buffer.rows);
      record_stream(buffer.own_row);
      if (factor != 1) {
        result.mul_(factor);
      }
      pair_up(buffer,
              collective_ == Collective::ReduceScatter ? &TensorShard::own : &TensorShard::whole,
              [&](const at::Tensor& packed, const at::Tensor& given) {
                record_stream(given);
                copies.add(given, packed);
              });
    }
    copies.finish();
  }

 private:
  struct Place {
    std::size_t shard;
    std::int64_t column;
  };
  /// A matrix with a row for each rank, or only that of `root`. A shard has the same columns in
  /// the rows of all its owners.
  struct FlatBuffer {
    std::vector<Place> places;
    std::int64_t width = 0;
    std::optional<int> root;
    at::Tensor rows;
    at::Tensor own_row;
  };

  void lay_out() {
    FlatBuffer shared;
    std::vector<std::int64_t> filled(info_.size());
    for (std::size_t index = 0; index < batch_.shards.size(); ++index) {
      const ShardSpec& spec = batch_.shards[index].spec;
      if (spec.owners() == 1 && spec.count > kLongestPadding && info_.size() > 1) {
        buffers_.push_back({.places = {{index, 0}}, .width = spec.count, .root = spec.first});
      } else if (spec.count > 0) {
        const auto rows = std::span(filled).subspan(spec.first, spec.owners());
        shared.places.push_back({index, std::ranges::max(rows)});
        std::ranges::fill(rows,
                          shared.places.back().column + std::min(spec.shard_size, spec.count));
      }
    }
    shared.width = std::ranges::max(filled);
    if (shared.width > 0) {
      buffers_.push_back(std::move(shared));
    }
  }

  /// Calls `visit` with each part of the buffer that stands for the shards' `side`, and with the
  /// part of that side.
  template <typename Visit>
  void pair_up(const FlatBuffer& buffer, at::Tensor TensorShard::* side, Visit visit) const {
    for (const auto& [index, column] : buffer.places) {
      const ShardSpec& spec = batch_.shards[index].spec;
      const at::Tensor& given = batch_.shards[index].*side;
      if (!given.defined()) {
        continue;
      }
      if (side == &TensorShard::own) {
        if (const std::int64_t size = spec.range(info_.rank).size; size > 0) {
          visit(flat_view(buffer.own_row, column, {size}), flat_view(given, 0, {size}));
        }
        continue;
      }
      const std::int64_t start = (buffer.root ? 0 : spec.first * buffer.width) + column;
      const std::int64_t full = spec.owners() - 1;
      if (has_streams(batch_.device) && spec.owners() <= kMostListedRanges) {
        for (std::int64_t row = 0; row < full; ++row) {
          visit(flat_view(buffer.rows, start + (row * buffer.width), {spec.shard_size}),
                flat_view(given, row * spec.shard_size, {spec.shard_size}));
        }
      } else if (full > 0) {
        visit(buffer.rows.as_strided({full, spec.shard_size}, {buffer.width, 1}, start),
              flat_view(given, 0, {full, spec.shard_size}));
      }
      const std::int64_t rest = spec.count - (full * spec.shard_size);
      visit(flat_view(buffer.rows, start + (full * buffer.width), {rest}),
            flat_view(given, full * spec.shard_size, {rest}));
    }
  }

  const Collective collective_;
  ShardBatch batch_;
  const GroupInfo& info_;
  std::vector<FlatBuffer> buffers_;
  std::optional<c10::Stream> in_use_on_;
};

void ShardBatcher::add(at::ScalarType dtype, c10::Device device, TensorShard shard) {
  const auto bytes = static_cast<std::int64_t>(shard.spec.count * c10::elementSize(dtype));
  std::size_t index = all_.size();
  while (index > 0 && (all_[index - 1].dtype != dtype || all_[index - 1].device != device)) {
    --index;
  }
  if (index == 0 || bytes_[index - 1] + bytes > kBatchBytes) {
    all_.push_back({dtype, device});
    bytes_.push_back(0);
    index = all_.size();
  }
  all_[index - 1].shards.push_back(std::move(shard));
  bytes_[index - 1] += bytes;
}

void all_reduce_and_divide(const CallScope& scope, const at::Tensor& flat, double divisor) {
  Operation operation = Operation::all_reduce(flat, ReduceOp::Average);
  operation.divisor = divisor;
  scope.perform(operation);
}

void reduce_scatter_coalesced(const CallScope& scope, const ShardBatch& batch, double divisor) {
  if (PiecewiseTransport* transport = batch.device.is_cpu() ? scope.piecewise() : nullptr) {
    const SpanLists spans(CollectiveKind::ReduceScatter, batch, scope.info());
    trace::count_sent(spans.bytes_sent);
    transport->reduce_parts(scope.call(spans.outline), spans.own, spans.parts,
                            {ReduceOp::Average, divisor});
    return;
  }
  PackedBatch packed_batch(PackedBatch::Collective::ReduceScatter, batch, scope.info());
  for (Operation& operation : packed_batch.operations()) {
    operation.divisor = divisor;
    scope.perform(operation);
  }
  packed_batch.unpack();
}

void accumulate_coalesced(const CallScope& scope, const ShardBatch& batch) {
  const GroupInfo& info = scope.info();
  if (PiecewiseTransport* transport = batch.device.is_cpu() ? scope.piecewise() : nullptr) {
    const SpanLists spans(CollectiveKind::ReduceScatter, batch, info);
    trace::count_sent(spans.bytes_sent);
    transport->reduce_parts(scope.call(spans.outline), spans.own, spans.parts,
                            {.op = ReduceOp::Sum, .adds_to_output = true});
    return;
  }
  check_sizes(batch, info);
  const auto options = at::device(batch.device).dtype(batch.dtype);
  std::vector<RangeCopy> copies;
  std::vector<std::pair<at::Tensor, at::Tensor>> sums_and_terms;
  for (const auto& [spec, whole, own] : batch.shards) {
    const at::Tensor given = whole.defined() ? whole : at::zeros({spec.count}, options);
    for (int owner = spec.first; spec.is_owner(owner); ++owner) {
      const auto [begin, size] = spec.range(owner);
      for (int rank = 0; rank < info.size(); ++rank) {
        RangeCopy& copy = copies.emplace_back(RangeCopy{rank, owner, size, options});
        if (rank == info.rank) {
          copy.source = flat_view(given, begin, {size});
        }
        if (owner == info.rank) {
          copy.target = at::empty({size}, options);
          sums_and_terms.emplace_back(flat_view(own, 0, {size}), copy.target);
        }
      }
    }
  }
  copy_ranges(scope, copies);
  for (const auto& [sum, term] : sums_and_terms) {
    sum.add_(term);
  }
}

void all_gather_coalesced(const CallScope& scope, const ShardBatch& batch,
                          const Producer& produce) {
  if (PiecewiseTransport* transport = batch.device.is_cpu() ? scope.piecewise() : nullptr) {
    SpanLists spans(CollectiveKind::AllGather, batch, scope.info());
    trace::count_sent(spans.bytes_sent);
    // Each range is sent from its place in the whole tensor, which may be in shared memory.
    const ByteSpans& places = spans.parts[scope.info().rank];
    for (std::size_t index = 0; index < places.size(); ++index) {
      if (ByteSpan& own = spans.own[index];
          places[index].data != nullptr && places[index].data != own.data) {
        std::copy_n(own.data, own.bytes, places[index].data);
        own = places[index];
      }
    }
    transport->gather_parts(scope.call(spans.outline), spans.parts, spans.own, produce);
    return;
  }
  if (produce) {
    produce(INT64_MAX);
  }
  PackedBatch packed_batch(PackedBatch::Collective::AllGather, batch, scope.info());
  for (const Operation& operation : packed_batch.operations()) {
    scope.perform(operation);
  }
  packed_batch.unpack();
}

CoalescedWork CoalescedWork::all_reduce(Communicator& comm, const char* purpose,
                                        const at::Tensor& flat,
                                        std::shared_ptr<const double> divisor) {
  CoalescedWork work;
  if (flat.is_cpu()) {
    work.completions_ = {comm.start(purpose, [flat, divisor](const CallScope& scope) {
      all_reduce_and_divide(scope, flat, *divisor);
    })};
    return work;
  }
  work.divisor_ = std::move(divisor);
  work.flat_ = flat;
  work.ranks_ = comm.info().size();
  work.completions_ = {comm.start(Operation::all_reduce(flat, ReduceOp::Average), purpose)};
  return work;
}

CoalescedWork CoalescedWork::reduce_scatter(Communicator& comm, const char* purpose,
                                            ShardBatch batch,
                                            std::shared_ptr<const double> divisor) {
  CoalescedWork work;
  if (batch.device.is_cpu()) {
    work.completions_ = {
        comm.start(purpose, [batch = std::move(batch), divisor](const CallScope& scope) mutable {
          reduce_scatter_coalesced(scope, std::exchange(batch, {}), *divisor);
        })};
    return work;
  }
  work.divisor_ = std::move(divisor);
  work.packed_batch_ = std::make_shared<PackedBatch>(PackedBatch::Collective::ReduceScatter,
                                                     std::move(batch), comm.info());
  work.start(comm, purpose);
  return work;
}

CoalescedWork CoalescedWork::all_gather(Communicator& comm, const char* purpose, ShardBatch batch) {
  CoalescedWork work;
  if (batch.device.is_cpu()) {
    work.completions_ = {
        comm.start(purpose, [batch = std::move(batch)](const CallScope& scope) mutable {
          all_gather_coalesced(scope, std::exchange(batch, {}));
        })};
    return work;
  }
  work.packed_batch_ = std::make_shared<PackedBatch>(PackedBatch::Collective::AllGather,
                                                     std::move(batch), comm.info());
  work.start(comm, purpose);
  return work;
}

void CoalescedWork::start(Communicator& comm, const char* purpose) {
  ranks_ = comm.info().size();
  for (Operation& operation : packed_batch_->operations()) {
    operation.caller_keeps_memory = true;
    completions_.push_back(comm.start(std::move(operation), purpose));
    packed_batch_->keep_for(comm.device_link()->stream());
  }
}

bool CoalescedWork::settle(Deadline deadline) const {
  return completions_.empty() || completions_.back()->done() ||
         (!deadline.passed() && completions_.back()->settle(deadline));
}

void CoalescedWork::finish() {
  for (const CompletionPtr& completion : completions_) {
    completion->wait_on_stream();
  }
  // A launch on a device cannot wait for the divisor, so it has divided by the number of ranks.
  const double correction = divisor_ && !completions_.empty() ? ranks_ / *divisor_ : 1;
  if (packed_batch_ && !completions_.empty()) {
    packed_batch_->unpack(correction);
  } else if (correction != 1) {
    flat_.mul_(correction);
  }
}

}  // namespace isograd
