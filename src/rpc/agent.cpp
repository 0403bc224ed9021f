#include "rpc/agent.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <future>
#include <iostream>

#include "base/text.h"
#include "device/errors.h"
#include "job/job.h"
#include "rpc/waits.h"
#include "trace/span.h"

namespace isograd::rpc {
namespace {

constexpr int kInternalPermits = 8;
constexpr int kNumberBits = 44;
/// How long `stop` waits for a peer to take the last answers.
constexpr Milliseconds kFlushLimit{5000};

std::string label_of(const std::string& name, int worker) {
  return text("worker \"", name, "\" (rank ", worker, ")");
}

std::vector<std::string> labels_of(std::vector<std::string> names) {
  for (int worker = 0; worker < std::ssize(names); ++worker) {
    names[worker] = label_of(names[worker], worker);
  }
  return names;
}

/// The exception's type and text.
Values describe(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& thrown) {
    return {c10::demangle(typeid(thrown).name()), message_of(thrown)};
  } catch (...) {
    return {"an unknown type", "It is not a std::exception."};
  }
}

const std::string& title_of(const CallRequest& request) {
  return request.title.empty() ? request.function : request.title;
}

/// Distributed autograd does not record calls that are made with gradients off.
CallObserverPtr observer_for_a_call() {
  return c10::GradMode::is_enabled() ? ObserverScope::current() : nullptr;
}

void complete(c10::ivalue::Future& future, const c10::IValue& value,
              const std::exception_ptr& error) {
  try {
    error ? future.setError(error) : future.markCompleted(value);
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): shutdown has failed it.
  }
}

}  // namespace

std::uint64_t unique_id(int worker) {
  static std::atomic<std::uint64_t> last{0};
  return (static_cast<std::uint64_t>(worker) << kNumberBits) + ++last;
}

int maker_of(std::uint64_t id) {
  return static_cast<int>(id >> kNumberBits);
}

CallObserverPtr& ObserverScope::current() {
  thread_local CallObserverPtr observer;
  return observer;
}

Agent::Agent(std::shared_ptr<Communicator> comm, std::vector<std::string> names,
             std::unique_ptr<ConnectionManager> connections, const Options& options)
    : comm_(std::move(comm)),
      self_(comm_->info().rank),
      names_(std::move(names)),
      timeout_(options.rpc_timeout),
      devices_there_(names_.size()),
      devices_back_(names_.size()),
      connections_(std::move(connections)),
      calls_(labels_of(names_)),
      user_pool_(options.num_worker_threads),
      internal_pool_(kInternalPermits) {
  for (const auto& [name, devices] : options.device_maps) {
    const auto worker = std::ranges::find(names_, name) - names_.begin();
    if (worker == size()) {
      throw UsageError(text("There is a device map for \"", name, "\", but no such worker."));
    }
    devices_there_[worker] = devices;
    for (const auto& [here, there] : devices) {
      if (!devices_back_[worker].emplace(there, here).second) {
        throw UsageError(text("The device map for \"", name, "\" sends two devices to ", there,
                              ", so results could not come back."));
      }
    }
  }
}

void Agent::serve() {
  connections_->serve({.frame = std::bind_front(&Agent::on_frame, this),
                       .lost = std::bind_front(&Agent::on_loss, this),
                       .tick = std::bind_front(&Agent::on_tick, this)});
}

void Agent::stop() {
  connections_->stop(kFlushLimit);
  for (int worker = 0; worker < size(); ++worker) {
    calls_.lose(worker, "is out of reach, because this worker has shut down");
  }
  if (service_) {
    service_->stop();
  }
  references_.stop();
  user_pool_.stop(ThreadPool::Queued::Dropped);
  internal_pool_.stop(ThreadPool::Queued::Finished);
  comm_.reset();
}

std::string Agent::label(int worker) const {
  return label_of(names_[worker], worker);
}

void Agent::check_id(std::uint64_t id) const {
  if (maker_of(id) >= size()) {
    refuse_malformed(text("the id ", id, " names no worker"));
  }
}

Deadline Agent::deadline(std::optional<Milliseconds> timeout) const {
  if (timeout && *timeout <= Milliseconds::zero()) {
    throw UsageError(
        text("A call got a timeout of ", timeout->count(), " ms, but it must be positive."));
  }
  return Deadline(timeout.value_or(timeout_));
}

bool Agent::is_idle() {
  return user_pool_.is_idle() && internal_pool_.is_idle() && calls_.is_empty();
}

void Agent::send(int to, MessageHeader header, MessageWriter& message,
                 const CallObserverPtr& observer) {
  references_.pin_for(to, message.references());
  if (observer) {
    header.tag = observer->sent(header.kind, to, message.tensors());
  }
  connections_->send(to, message.frame(header));
}

std::uint64_t Agent::send_request(const CallRequest& request, const Values& arguments,
                                  std::uint64_t owner, const CallObserverPtr& observer,
                                  PendingCalls::OnDone on_done) {
  if (request.to < 0 || request.to >= size()) {
    throw UsageError(text("There is no worker of rank ", request.to, ": there are ", size(), "."));
  }
  MessageWriter message(request.function, arguments, devices_there_[request.to]);
  PendingCalls::PendingCall call{.to = request.to,
                                 .what = title_of(request),
                                 .bytes = message.size(),
                                 .deadline = deadline(request.timeout),
                                 .on_done = std::move(on_done)};
  const std::optional<std::uint32_t> depth = ThreadPool::depth();
  if (depth) {
    // A call from within a served call ignores the limit on pending calls, because those calls may
    // be waiting for this one.
    ThreadPool::release_permit();
  } else if (!builtins_.contains(request.function)) {
    calls_.await_capacity(call, [&] { return connections_->backlog_bytes(request.to); });
  }
  const std::uint64_t id = calls_.open(std::move(call));
  if (id != 0) {
    send(request.to, {.depth = depth ? *depth + 1 : 0, .call = id, .owner = owner}, message,
         observer);
  }
  return id;
}

c10::IValue Agent::call(const CallRequest& request, const Values& arguments) {
  const Span span(Activity::RemoteCall, title_of(request), request.to);
  const auto answer = std::make_shared<std::promise<std::shared_ptr<Frame>>>();
  const CallObserverPtr observer = observer_for_a_call();
  const std::uint64_t id =
      send_request(request, arguments, 0, observer,
                   [answer](std::shared_ptr<Frame> frame, const std::exception_ptr& error) {
                     error ? answer->set_exception(error) : answer->set_value(std::move(frame));
                   });
  auto frame = answer->get_future();
  try {
    await_interruptibly(frame);
  } catch (const Error&) {
    // The user has interrupted the wait. End the call, so that its answer is treated as a late one.
    calls_.answer(request.to, id, nullptr);
    throw;
  }
  return read_answer(request.to, *frame.get(), observer);
}

FuturePtr Agent::start(const CallRequest& request, const Values& arguments, std::uint64_t owner) {
  const Span span(Activity::RemoteCall, title_of(request), request.to);
  FuturePtr future = detail::make_future();
  const CallObserverPtr observer = observer_for_a_call();
  const auto on_done = [this, from = request.to, future, observer](
                           const std::shared_ptr<Frame>& frame, std::exception_ptr error) {
    const ObserverScope scope(observer);
    c10::IValue result;
    try {
      result = error ? result : read_answer(from, *frame, observer);
    } catch (...) {
      error = std::current_exception();
    }
    complete(*future, result, error);
  };
  // The callback is moved into the task, so that the connections' thread never destroys it: that
  // may need Python's lock.
  send_request(request, arguments, owner, observer,
               [this, next = PendingCalls::OnDone(on_done)](std::shared_ptr<Frame> frame,
                                                            std::exception_ptr error) mutable {
                 internal_pool_.post(1, std::bind_front(std::exchange(next, nullptr),
                                                        std::move(frame), std::move(error)));
               });
  return future;
}

ReferencePtr Agent::create(const CallRequest& request, const Values& arguments) {
  return references_.create(request.to,
                            [&](std::uint64_t id) { return start(request, arguments, id); });
}

void Agent::notify(int to, const std::string& function, const Values& arguments) {
  MessageWriter message(function, arguments);
  send(to, {.kind = MessageKind::OneWay, .depth = 1}, message, nullptr);
}

Values Agent::read_values(int from, MessageReader& reader, const CallObserverPtr& observer,
                          const DeviceMap& devices) {
  const std::vector<ReferencePtr> references = references_.receive(from, reader.take_references());
  const std::vector<at::Tensor> tensors = reader.take_tensors(devices);
  if (observer && reader.header().tag.context != 0) {
    observer->received(from, reader.header().tag, tensors);
  }
  return reader.take_values(references, tensors);
}

c10::IValue Agent::read_answer(int from, Frame& frame, const CallObserverPtr& observer) {
  MessageReader reader(frame);
  const Values values = read_values(from, reader, observer, devices_back_[from]);
  if (reader.header().kind == MessageKind::Failure) {
    throw RemoteError(names_[from], values.at(0).toStringRef(), values.at(1).toStringRef());
  }
  return values.at(0);
}

void Agent::on_frame(int from, Frame frame) {
  const auto shared = std::make_shared<Frame>(std::move(frame));
  const MessageReader reader(*shared);
  const MessageHeader& header = reader.header();
  if (header.kind == MessageKind::Request || header.kind == MessageKind::OneWay) {
    const bool is_builtin = builtins_.contains(reader.function());
    (is_builtin ? internal_pool_ : user_pool_)
        .post(is_builtin ? header.depth + 1 : header.depth,
              [this, from, shared] { run(from, *shared); });
  } else if (!calls_.answer(from, header.call, shared)) {
    // The call has timed out, but the callee has pinned the references in its answer. Receiving and
    // dropping them releases those pins.
    post([this, from, shared] {
      try {
        references_.receive(from, MessageReader(*shared).take_references());
      } catch (const Error& error) {
        warn(error.what());
      }
    });
  }
}

void Agent::on_loss(int worker, const std::string& cause) {
  calls_.lose(worker, cause);
  post([this, worker] {
    service_->lose(worker);
    references_.lose(worker);
    termination_.end_round_if_complete();
  });
}

void Agent::on_tick() {
  calls_.expire();
  // A user's callback may block, unseen by the pool, on a future that a queued task would complete.
  internal_pool_.grow_if_stalled();
  // The job's monitor knows of losses that no connection shows: a frozen worker, or a dead one that
  // was never connected to this one.
  for (int worker = 0; worker < size(); ++worker) {
    const Presence presence = comm_->job().status().presence(comm_->info().members[worker]);
    if (presence != Presence::Here) {
      connections_->drop_worker(worker, presence == Presence::Silent
                                            ? "was frozen or cut off for ISOGRAD_PEER_TIMEOUT"
                                            : "has died or shut down");
    }
  }
}

void Agent::run(int caller, Frame& frame) {
  MessageReader reader(frame);
  const Span span(Activity::Serving, reader.function(), caller);
  const auto builtin = builtins_.find(reader.function());
  IncomingCall incoming{caller, reader.header(), builtin != builtins_.end()};
  c10::IValue result;
  std::exception_ptr error;
  try {
    if (incoming.header.tag.context != 0) {
      incoming.observer = service_->join(caller, incoming.header.tag);
    }
    if (incoming.header.owner != 0) {
      incoming.owner = references_.begin_value(caller, incoming.header.owner);
    }
    const ObserverScope scope(incoming.observer);
    // This also undoes any change that the function makes, which the thread's next call must not
    // inherit.
    const c10::AutoGradMode grad_mode(true);
    Values arguments = read_values(caller, reader, incoming.observer, {});
    if (incoming.is_builtin) {
      arguments.insert(arguments.begin(), caller);
      result = builtin->second(std::move(arguments));
    } else {
      result = run_function(reader.function(), std::move(arguments));
    }
  } catch (...) {
    error = std::current_exception();
  }
  if (!result.isFuture()) {
    finish(incoming, result, error);
    return;
  }
  result.toFuture()->addCallback([weak = weak_from_this(), incoming](c10::ivalue::Future& done) {
    if (const auto self = weak.lock()) {
      self->finish(incoming, done.hasError() ? c10::IValue() : done.value(), done.exception_ptr());
    }
  });
}

void Agent::finish(const IncomingCall& incoming, const c10::IValue& result,
                   std::exception_ptr error) {
  if (incoming.owner) {
    complete(*incoming.owner->value(), result, error);
  }
  if (incoming.header.kind == MessageKind::OneWay) {
    if (error) {
      warn(text("A message from ", label(incoming.caller), " failed: ", describe(error)[1]));
    }
    return;
  }
  std::optional<MessageWriter> message;
  try {
    if (!error) {
      // Python's pickler refuses a result that would lose its gradient, but only if it sees that
      // the call is being recorded.
      const ObserverScope scope(incoming.observer);
      const c10::AutoGradMode grad_mode(true);
      message.emplace("", Values{incoming.header.owner != 0 ? c10::IValue() : result});
    }
  } catch (...) {
    error = std::current_exception();
  }
  if (error) {
    const Values description = describe(error);
    message.emplace("", description);
    // The caller may never read the answer. The library does read those of its own calls.
    if (!incoming.is_builtin) {
      std::cerr << text("isograd: On worker \"", names_[self_], "\", ",
                        description[0].toStringRef(), ": ", description[1].toStringRef(), "\n");
    }
  }
  send(incoming.caller,
       {.kind = error ? MessageKind::Failure : MessageKind::Result, .call = incoming.header.call},
       *message, incoming.observer);
}

}  // namespace isograd::rpc
