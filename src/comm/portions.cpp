#include "comm/portions.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <optional>
#include <span>

#include "device/streams.h"

namespace isograd {
namespace {

constexpr std::int64_t kShipmentBytes = std::int64_t{32} << 20;
/// A larger tensor with one owner travels alone, because every rank's row would be padded to it.
constexpr std::int64_t kLongestPadding = 16384;

std::byte* address_of(const at::Tensor& tensor, std::size_t offset = 0) {
  return tensor.defined() ? static_cast<std::byte*>(tensor.data_ptr()) + offset : nullptr;
}

/// A shipment as a `PiecewiseTransport` takes it.
struct Pieces {
  Pieces(Kind kind, const Shipment& shipment, const GroupInfo& info)
      : outline{.signature = {.kind = kind, .dtype = shipment.dtype, .count = 0}},
        parts(info.size()) {
    const std::size_t element = c10::elementSize(shipment.dtype);
    for (const auto& [split, whole, own_range] : shipment.portions) {
      outline.signature.count += split.count;
      for (int rank = split.first; rank < split.first + split.owners(); ++rank) {
        const auto [begin, size] = split.range(rank);
        parts[rank].push_back({address_of(whole, begin * element), size * element});
      }
      if (split.is_owner(info.rank)) {
        own.push_back({address_of(own_range), parts[info.rank].back().bytes});
      }
    }
  }

  Operation outline;
  std::vector<Runs> parts;
  Runs own;
};

}  // namespace

/// A shipment as ordinary collectives take it. Works on the current stream.
class Packing {
 public:
  enum class Way : std::uint8_t { ToOwners, FromOwners };

  Packing(Way way, Shipment shipment, const GroupInfo& info)
      : way_(way), shipment_(std::move(shipment)), info_(info) {
    lay_out();
    const auto options = at::device(shipment_.device).dtype(shipment_.dtype);
    CopyBatch copies;
    for (Sheet& sheet : sheets_) {
      const std::int64_t rows = sheet.root ? 1 : info.size();
      sheet.rows = way == Way::ToOwners ? at::zeros({rows, sheet.width}, options)
                                        : at::empty({rows, sheet.width}, options);
      sheet.own_row = sheet.root ? sheet.rows : at::empty({sheet.width}, options);
      pair_up(
          sheet, way == Way::ToOwners ? &Portion::whole : &Portion::own,
          [&](const at::Tensor& packed, const at::Tensor& given) { copies.add(packed, given); });
    }
    copies.finish();
    for (Portion& portion : shipment_.portions) {
      (way == Way::ToOwners ? portion.whole : portion.own).reset();
    }
  }

  [[nodiscard]] std::vector<Operation> operations() const {
    std::vector<Operation> operations;
    for (const auto& [places, width, root, rows, own_row] : sheets_) {
      if (way_ == Way::ToOwners) {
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

  /// For a reduction that has been started, whose operations keep their inputs.
  void drop_inputs() {
    for (Sheet& sheet : sheets_) {
      sheet.rows.reset();
    }
  }

  /// After the operations.
  void unpack(double factor = 1) const {
    CopyBatch copies;
    for (const Sheet& sheet : sheets_) {
      const at::Tensor& result = way_ == Way::ToOwners ? sheet.own_row : sheet.rows;
      use_here(result);
      if (factor != 1) {
        result.mul_(factor);
      }
      pair_up(sheet, way_ == Way::ToOwners ? &Portion::own : &Portion::whole,
              [&](const at::Tensor& packed, const at::Tensor& given) {
                use_here(given);
                copies.add(given, packed);
              });
    }
    copies.finish();
  }

 private:
  struct Place {
    std::size_t portion;
    std::int64_t column;
  };
  /// A matrix with a row for each rank, or only that of `root`. A portion has the same columns in
  /// the rows of all its owners.
  struct Sheet {
    std::vector<Place> places;
    std::int64_t width = 0;
    std::optional<int> root;
    at::Tensor rows;
    at::Tensor own_row;
  };

  void lay_out() {
    Sheet shared;
    std::vector<std::int64_t> filled(info_.size());
    for (std::size_t index = 0; index < shipment_.portions.size(); ++index) {
      const Split& split = shipment_.portions[index].split;
      if (split.owners() == 1 && split.count > kLongestPadding && info_.size() > 1) {
        sheets_.push_back({.places = {{index, 0}}, .width = split.count, .root = split.first});
      } else if (split.count > 0) {
        const auto rows = std::span(filled).subspan(split.first, split.owners());
        shared.places.push_back({index, std::ranges::max(rows)});
        std::ranges::fill(rows, shared.places.back().column + std::min(split.share, split.count));
      }
    }
    shared.width = std::ranges::max(filled);
    if (shared.width > 0) {
      sheets_.push_back(std::move(shared));
    }
  }

  /// Calls `visit` with each part of the sheet that stands for the portions' `side`, and with the
  /// part of that side.
  template <typename Visit>
  void pair_up(const Sheet& sheet, at::Tensor Portion::* side, Visit visit) const {
    for (const auto& [index, column] : sheet.places) {
      const Split& split = shipment_.portions[index].split;
      const at::Tensor& given = shipment_.portions[index].*side;
      if (!given.defined()) {
        continue;
      }
      if (side == &Portion::own) {
        if (const std::int64_t size = split.range(info_.rank).size; size > 0) {
          visit(window(sheet.own_row, column, {size}), window(given, 0, {size}));
        }
        continue;
      }
      const std::int64_t start = (sheet.root ? 0 : split.first * sheet.width) + column;
      const std::int64_t full = split.owners() - 1;
      if (full > 0) {
        visit(sheet.rows.as_strided({full, split.share}, {sheet.width, 1}, start),
              window(given, 0, {full, split.share}));
      }
      const std::int64_t rest = split.count - (full * split.share);
      visit(window(sheet.rows, start + (full * sheet.width), {rest}),
            window(given, full * split.share, {rest}));
    }
  }

  const Way way_;
  Shipment shipment_;
  const GroupInfo& info_;
  std::vector<Sheet> sheets_;
};

void Shipments::add(at::ScalarType dtype, c10::Device device, Portion portion) {
  const auto bytes = static_cast<std::int64_t>(portion.split.count * c10::elementSize(dtype));
  std::size_t index = all_.size();
  while (index > 0 && (all_[index - 1].dtype != dtype || all_[index - 1].device != device)) {
    --index;
  }
  if (index == 0 || bytes_[index - 1] + bytes > kShipmentBytes) {
    all_.push_back({dtype, device});
    bytes_.push_back(0);
    index = all_.size();
  }
  all_[index - 1].portions.push_back(std::move(portion));
  bytes_[index - 1] += bytes;
}

void reduce_to_owners(const CallScope& scope, const Shipment& shipment, double divisor) {
  if (PiecewiseTransport* transport = shipment.device.is_cpu() ? scope.piecewise() : nullptr) {
    const Pieces pieces(Kind::ReduceScatter, shipment, scope.info());
    transport->reduce_parts(scope.call(pieces.outline), pieces.own, pieces.parts,
                            {ReduceOp::Average, divisor});
    return;
  }
  const Packing packing(Packing::Way::ToOwners, shipment, scope.info());
  for (Operation& operation : packing.operations()) {
    operation.divisor = divisor;
    scope.perform(operation);
  }
  packing.unpack();
}

void gather_from_owners(const CallScope& scope, const Shipment& shipment, const Producer& produce) {
  if (PiecewiseTransport* transport = shipment.device.is_cpu() ? scope.piecewise() : nullptr) {
    const Pieces pieces(Kind::AllGather, shipment, scope.info());
    transport->gather_parts(scope.call(pieces.outline), pieces.parts, pieces.own, produce);
    const Runs& places = pieces.parts[scope.info().rank];
    for (std::size_t index = 0; index < places.size(); ++index) {
      if (const Run& own = pieces.own[index];
          places[index].data != nullptr && places[index].data != own.data) {
        std::copy_n(own.data, own.bytes, places[index].data);
      }
    }
    return;
  }
  if (produce) {
    produce(INT64_MAX);
  }
  const Packing packing(Packing::Way::FromOwners, shipment, scope.info());
  for (const Operation& operation : packing.operations()) {
    scope.perform(operation);
  }
  packing.unpack();
}

Delivery Delivery::to_owners(Communicator& comm, const char* purpose, Shipment shipment,
                             std::shared_ptr<const double> divisor) {
  Delivery delivery;
  if (shipment.device.is_cpu()) {
    delivery.completions_ = {comm.start(
        purpose, [shipment = std::move(shipment), divisor](const CallScope& scope) mutable {
          reduce_to_owners(scope, std::exchange(shipment, {}), *divisor);
        })};
    return delivery;
  }
  // A launch cannot wait for the divisor, so `finish` corrects for an unusual one.
  delivery.divisor_ = std::move(divisor);
  delivery.packing_ =
      std::make_shared<Packing>(Packing::Way::ToOwners, std::move(shipment), comm.info());
  delivery.start(comm, purpose);
  delivery.packing_->drop_inputs();
  return delivery;
}

Delivery Delivery::from_owners(Communicator& comm, const char* purpose, Shipment shipment) {
  Delivery delivery;
  if (shipment.device.is_cpu()) {
    delivery.completions_ = {
        comm.start(purpose, [shipment = std::move(shipment)](const CallScope& scope) mutable {
          gather_from_owners(scope, std::exchange(shipment, {}));
        })};
    return delivery;
  }
  delivery.packing_ =
      std::make_shared<Packing>(Packing::Way::FromOwners, std::move(shipment), comm.info());
  delivery.start(comm, purpose);
  return delivery;
}

void Delivery::start(Communicator& comm, const char* purpose) {
  ranks_ = comm.info().size();
  for (Operation& operation : packing_->operations()) {
    completions_.push_back(comm.start(std::move(operation), purpose));
  }
}

bool Delivery::settle(Deadline deadline) const {
  return completions_.empty() || completions_.back()->done() ||
         (!deadline.passed() && completions_.back()->settle(deadline));
}

void Delivery::finish() {
  for (const CompletionPtr& completion : completions_) {
    completion->wait();
  }
  if (packing_ && !completions_.empty()) {
    packing_->unpack(divisor_ ? ranks_ / *divisor_ : 1);
  }
}

}  // namespace isograd
