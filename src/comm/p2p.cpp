#include "comm/p2p.h"

#include <isograd/error.h>

#include "base/text.h"
#include "device/tensors.h"
#include "job/job.h"
#include "job/wait.h"
#include "trace/meter.h"
#include "trace/span.h"

namespace isograd {

using Direction = Transfer::Direction;

P2P::P2P(std::shared_ptr<Job> job, std::shared_ptr<const GroupInfo> info, CallCounters& counters,
         std::unique_ptr<P2PTransport> transport)
    : job_(std::move(job)),
      info_(std::move(info)),
      counters_(counters),
      traffic_(std::make_shared<std::vector<Traffic>>(info_->size())),
      transport_(std::move(transport)) {}

void P2P::check(Direction direction, const at::Tensor& tensor, int peer, int tag) const {
  const bool sending = direction == Direction::Send;
  const char* call = name_of(direction);
  (sending ? check_readable : check_writable)(call, tensor);
  if (sending || peer != kAnyRank) {
    check_rank(call, *info_, peer);
  }
  if (peer == info_->rank || info_->size() == 1) {
    throw UsageError(text(call, " needs another rank than its own, rank ", info_->rank, "."));
  }
  if (tag < 0 || tag >= kTagLimit) {
    throw UsageError(
        text(call, " got the tag ", tag, ", but tags run from 0 to ", kTagLimit - 1, "."));
  }
}

P2P::PreparedTransfer P2P::prepare(Direction direction, const at::Tensor& tensor, int peer,
                                   int tag) {
  check(direction, tensor, peer, tag);
  PreparedTransfer prepared{.transfer = {.direction = direction, .peer = peer, .tag = tag}};
  prepared.completion = std::make_shared<Completion>(job_, target_of(prepared.transfer));
  direction == Direction::Send ? prepare_send(prepared, tensor) : prepare_receive(prepared, tensor);
  return prepared;
}

void P2P::prepare_send(PreparedTransfer& prepared, const at::Tensor& tensor) {
  prepared.transfer.data =
      tensor.is_cpu() ? contiguous(alias_of(tensor))
                      : prepared.source.emplace(tensor, HostCopy::Start::WithValues).host();
  trace::count_sent(static_cast<std::int64_t>(tensor.nbytes()));
  counters_.count_send(info_->members[prepared.transfer.peer]);
  prepared.transfer.finish = [completion = prepared.completion, traffic = traffic_](
                                 int other, const std::exception_ptr& error) {
    ++(*traffic)[other].sent;
    completion->finish(error, other);
  };
}

void P2P::prepare_receive(PreparedTransfer& prepared, const at::Tensor& tensor) {
  at::Tensor own = alias_of(tensor);
  if (!tensor.is_cpu()) {
    HostCopy copy(tensor, HostCopy::Start::Blank);
    own = copy.host();
    prepared.completion->on_wait([copy = std::move(copy)]() mutable { copy.deliver(); });
  }
  prepared.transfer.data = contiguous(own);
  counters_.count_receive(prepared.transfer.peers(*info_));
  prepared.transfer.finish = [completion = prepared.completion, own, data = prepared.transfer.data,
                              traffic = traffic_](int other, const std::exception_ptr& error) {
    if (!error) {
      if (!data.is_same(own)) {
        copy_values(own, data);
      }
      ++(*traffic)[other].received;
    }
    completion->finish(error, other);
  };
}

std::function<WaitTarget()> P2P::target_of(const Transfer& transfer) const {
  const bool sending = transfer.direction == Direction::Send;
  // The peer must start one more matching call than have ended so far. The count stays zero if the
  // transfer depends on no particular rank's call.
  std::uint64_t count = 0;
  if (sending && !transport_->buffers()) {
    count = (*traffic_)[transfer.peer].sent + 1;
  } else if (!sending && transfer.peer != kAnyRank) {
    count = (*traffic_)[transfer.peer].received + 1;
  }
  return [info = info_, transfer, sending, count] {
    const std::span<const int> peers = transfer.peers(*info);
    return WaitTarget{.call = transfer.name(*info),
                      .comm = info->id,
                      .ranks = {peers.begin(), peers.end()},
                      .counted = sending ? Counted::Receives : Counted::Sends,
                      .count = count};
  };
}

int P2P::run(Direction direction, const at::Tensor& tensor, int peer, int tag) {
  const Span span(Activity::Call, name_of(direction), peer);
  PreparedTransfer prepared = prepare(direction, tensor, peer, tag);
  if (const CompletionPtr earlier = device_sends_.last_pending();
      earlier && direction == Direction::Send) {
    earlier->settle();
  }
  if (prepared.source) {
    prepared.source->await();
  }
  {
    Wait wait(*job_, info_->timeout.get(), [&] { return prepared.completion->wait_target(); });
    transport_->drive(std::move(prepared.transfer), [&] { wait.watch(); });
  }
  prepared.completion->wait();
  return prepared.completion->peer();
}

CompletionPtr P2P::start(Direction direction, const at::Tensor& tensor, int peer, int tag) {
  const Span span(Activity::Call, name_of(direction), peer);
  PreparedTransfer prepared = prepare(direction, tensor, peer, tag);
  CompletionPtr completion = prepared.completion;
  const bool sending = direction == Direction::Send;
  if (sending &&
      ((prepared.source && has_streams(tensor.device())) || device_sends_.last_pending())) {
    const auto post = [this, prepared = std::move(prepared)] {
      try {
        if (prepared.source) {
          prepared.source->await();
        }
      } catch (const std::exception&) {
        prepared.transfer.finish(prepared.transfer.peer, std::current_exception());
        return;
      }
      transport_->start(prepared.transfer);
    };
    device_sends_.push(
        post, std::make_shared<Completion>(job_, [] { return WaitTarget{.call = "send"}; }));
  } else {
    transport_->start(std::move(prepared.transfer));
  }
  if (sending && !completion->done()) {
    const std::scoped_lock lock(sends_mutex_);
    std::erase_if(sends_, [](const CompletionPtr& send) { return send->done(); });
    sends_.push_back(completion);
  }
  return completion;
}

std::vector<CompletionPtr> P2P::take_sends() {
  const std::scoped_lock lock(sends_mutex_);
  return std::exchange(sends_, {});
}

}  // namespace isograd
