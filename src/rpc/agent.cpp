#include "rpc/agent.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <future>

#include "base/text.h"
#include "device/errors.h"
#include "rpc/waits.h"
#include "trace/span.h"

namespace isograd::rpc {
namespace {

constexpr int kChorePlaces = 8;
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

const std::string& title_of(const Request& request) {
  return request.title.empty() ? request.function : request.title;
}

/// Calls made with gradients off are not recorded.
TracePtr trace_for_a_call() {
  return c10::GradMode::is_enabled() ? TraceScope::current() : nullptr;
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

TracePtr& TraceScope::current() {
  thread_local TracePtr trace;
  return trace;
}

Agent::Agent(std::shared_ptr<Communicator> comm, std::vector<std::string> names,
             std::unique_ptr<Switchboard> switchboard, const Options& options)
    : comm_(std::move(comm)),
      self_(comm_->info().rank),
      names_(std::move(names)),
      timeout_(options.rpc_timeout),
      devices_there_(names_.size()),
      devices_back_(names_.size()),
      switchboard_(std::move(switchboard)),
      calls_(labels_of(names_)),
      functions_(options.num_worker_threads),
      chores_(kChorePlaces) {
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
  switchboard_->serve({.frame = std::bind_front(&Agent::on_frame, this),
                       .lost = std::bind_front(&Agent::on_loss, this),
                       .tick = std::bind_front(&Agent::on_tick, this)});
}

void Agent::stop() {
  switchboard_->stop(kFlushLimit);
  for (int worker = 0; worker < size(); ++worker) {
    calls_.lose(worker, "is out of reach, because this worker has shut down");
  }
  if (service_) {
    service_->stop();
  }
  references_.stop();
  functions_.stop(Pool::Queued::Dropped);
  chores_.stop(Pool::Queued::Run);
  comm_.reset();
}

std::string Agent::label(int worker) const {
  return label_of(names_[worker], worker);
}

Deadline Agent::deadline(std::optional<Milliseconds> timeout) const {
  if (timeout && *timeout <= Milliseconds::zero()) {
    throw UsageError(
        text("A call got a timeout of ", timeout->count(), " ms, but it must be positive."));
  }
  return Deadline(timeout.value_or(timeout_));
}

bool Agent::is_idle() {
  return functions_.is_idle() && chores_.is_idle() && calls_.is_empty();
}

void Agent::send(int to, Header header, Letter& letter, const TracePtr& trace) {
  references_.lend(to, letter.references());
  if (trace) {
    header.tag = trace->sent(header.kind, to, letter.tensors());
  }
  switchboard_->send(to, letter.frame(header));
}

std::uint64_t Agent::send_request(const Request& request, const Values& arguments,
                                  std::uint64_t owner, const TracePtr& trace,
                                  Calls::Settle settle) {
  if (request.to < 0 || request.to >= size()) {
    throw UsageError(text("There is no worker of rank ", request.to, ": there are ", size(), "."));
  }
  Letter letter(request.function, arguments, devices_there_[request.to]);
  Calls::Call call{.to = request.to,
                   .what = title_of(request),
                   .bytes = letter.size(),
                   .deadline = deadline(request.timeout),
                   .settle = std::move(settle)};
  const std::optional<std::uint32_t> depth = Pool::depth();
  if (depth) {
    // The calls that fill the room may be waiting for this one.
    Pool::step_aside();
  } else if (!own_functions_.contains(request.function)) {
    calls_.await_room(call, [&] { return switchboard_->backlog_bytes(request.to); });
  }
  const std::uint64_t id = calls_.open(std::move(call));
  if (id != 0) {
    send(request.to, {.depth = depth ? *depth + 1 : 0, .call = id, .owner = owner}, letter, trace);
  }
  return id;
}

c10::IValue Agent::call(const Request& request, const Values& arguments) {
  const Span span(Activity::RemoteCall, title_of(request), request.to);
  const auto answer = std::make_shared<std::promise<std::shared_ptr<Frame>>>();
  const TracePtr trace = trace_for_a_call();
  const std::uint64_t id =
      send_request(request, arguments, 0, trace,
                   [answer](std::shared_ptr<Frame> frame, const std::exception_ptr& error) {
                     error ? answer->set_exception(error) : answer->set_value(std::move(frame));
                   });
  auto frame = answer->get_future();
  try {
    await_interruptibly(frame);
  } catch (const Error&) {
    // An answer that still comes is then taken for a late one.
    calls_.answer(request.to, id, nullptr);
    throw;
  }
  return read_answer(request.to, *frame.get(), trace);
}

FuturePtr Agent::start(const Request& request, const Values& arguments, std::uint64_t owner) {
  const Span span(Activity::RemoteCall, title_of(request), request.to);
  FuturePtr future = detail::make_future();
  const TracePtr trace = trace_for_a_call();
  const auto settle = [this, from = request.to, future, trace](const std::shared_ptr<Frame>& frame,
                                                               std::exception_ptr error) {
    const TraceScope scope(trace);
    c10::IValue result;
    try {
      result = error ? result : read_answer(from, *frame, trace);
    } catch (...) {
      error = std::current_exception();
    }
    complete(*future, result, error);
  };
  // Moved on, so that the switchboard's thread never drops what may need Python's lock.
  send_request(request, arguments, owner, trace,
               [this, next = Calls::Settle(settle)](std::shared_ptr<Frame> frame,
                                                    std::exception_ptr error) mutable {
                 chores_.post(1, std::bind_front(std::exchange(next, nullptr), std::move(frame),
                                                 std::move(error)));
               });
  return future;
}

ReferencePtr Agent::create(const Request& request, const Values& arguments) {
  return references_.create(request.to,
                            [&](std::uint64_t id) { return start(request, arguments, id); });
}

void Agent::notify(int to, const std::string& function, const Values& arguments) {
  Letter letter(function, arguments);
  send(to, {.kind = Kind::Notice, .depth = 1}, letter, nullptr);
}

Values Agent::read_values(int from, MessageReader& reader, const TracePtr& trace,
                          const DeviceMap& devices) {
  const std::vector<ReferencePtr> references = references_.borrow(from, reader.take_references());
  const std::vector<at::Tensor> tensors = reader.take_tensors(devices);
  if (trace && reader.header().tag.context != 0) {
    trace->received(from, reader.header().tag, tensors);
  }
  return reader.take_values(references, tensors);
}

c10::IValue Agent::read_answer(int from, Frame& frame, const TracePtr& trace) {
  MessageReader reader(frame);
  const Values values = read_values(from, reader, trace, devices_back_[from]);
  if (reader.header().kind == Kind::Failure) {
    throw RemoteError(names_[from], values.at(0).toStringRef(), values.at(1).toStringRef());
  }
  return values.at(0);
}

void Agent::on_frame(int from, Frame frame) {
  const auto shared = std::make_shared<Frame>(std::move(frame));
  const MessageReader reader(*shared);
  const Header& header = reader.header();
  if (header.kind == Kind::Request || header.kind == Kind::Notice) {
    const bool is_own = own_functions_.contains(reader.function());
    (is_own ? chores_ : functions_)
        .post(is_own ? header.depth + 1 : header.depth,
              [this, from, shared] { run(from, *shared); });
  } else if (!calls_.answer(from, header.call, shared)) {
    // The call has timed out, but the references in its answer were lent.
    post([this, from, shared] {
      try {
        references_.borrow(from, MessageReader(*shared).take_references());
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
    quiet_.review();
  });
}

void Agent::on_tick() {
  calls_.expire();
  // Callbacks may wait in ways that the pool cannot see, for calls that it has yet to complete.
  chores_.widen_if_stalled();
  // This finds the workers that are silent, or that never had a connection to this one.
  for (int worker = 0; worker < size(); ++worker) {
    const Presence presence = comm_->job().status().presence(comm_->info().members[worker]);
    if (presence != Presence::Here) {
      switchboard_->give_up(worker, presence == Presence::Silent
                                        ? "was frozen or cut off for ISOGRAD_PEER_TIMEOUT"
                                        : "has died or shut down");
    }
  }
}

void Agent::run(int caller, Frame& frame) {
  MessageReader reader(frame);
  const Span span(Activity::Serving, reader.function(), caller);
  Errand errand{caller, reader.header()};
  c10::IValue result;
  std::exception_ptr error;
  try {
    if (errand.header.tag.context != 0) {
      errand.trace = service_->join(caller, errand.header.tag);
    }
    if (errand.header.owner != 0) {
      errand.owner = references_.keep(caller, errand.header.owner);
    }
    const TraceScope scope(errand.trace);
    // Also undoes a function's own setting, which the thread's next one must not inherit.
    const c10::AutoGradMode grad_mode(true);
    Values arguments = read_values(caller, reader, errand.trace, {});
    if (const auto own = own_functions_.find(reader.function()); own != own_functions_.end()) {
      arguments.insert(arguments.begin(), caller);
      result = own->second(std::move(arguments));
    } else {
      result = run_function(reader.function(), std::move(arguments));
    }
  } catch (...) {
    error = std::current_exception();
  }
  if (!result.isFuture()) {
    finish(errand, result, error);
    return;
  }
  result.toFuture()->addCallback([weak = weak_from_this(), errand](c10::ivalue::Future& done) {
    if (const auto self = weak.lock()) {
      self->finish(errand, done.hasError() ? c10::IValue() : done.value(), done.exception_ptr());
    }
  });
}

void Agent::finish(const Errand& errand, const c10::IValue& result, std::exception_ptr error) {
  if (errand.owner) {
    complete(*errand.owner->value(), result, error);
  }
  if (errand.header.kind == Kind::Notice) {
    if (error) {
      warn(text("A message from ", label(errand.caller), " failed: ", describe(error)[1]));
    }
    return;
  }
  std::optional<Letter> letter;
  try {
    if (!error) {
      // Python refuses to pickle what would lose its gradient only while it is recording.
      const TraceScope scope(errand.trace);
      const c10::AutoGradMode grad_mode(true);
      letter.emplace("", Values{errand.header.owner != 0 ? c10::IValue() : result});
    }
  } catch (...) {
    error = std::current_exception();
  }
  if (error) {
    letter.emplace("", describe(error));
  }
  send(errand.caller, {.kind = error ? Kind::Failure : Kind::Result, .call = errand.header.call},
       *letter, errand.trace);
}

}  // namespace isograd::rpc
