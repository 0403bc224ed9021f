#include "job/monitor.h"

#include "job/protocol.h"

namespace isograd {
namespace {

constexpr Milliseconds kFlushLimit{1000};

}  // namespace

Monitor::Monitor(int rank, int size, std::string token, const std::string& address)
    : protocol_(std::make_unique<Protocol>(rank, size, std::move(token), address)) {}

Monitor::~Monitor() {
  leave();
}

Endpoint Monitor::endpoint() const {
  return {protocol_->address, protocol_->links.port()};
}

const Status& Monitor::status() const {
  return protocol_->status;
}

std::future<bool> Monitor::attach(const Endpoint& coordinator) {
  auto admitted = std::make_shared<std::promise<bool>>();
  protocol_->links.post(
      [this, coordinator, admitted] { protocol_->attach(coordinator, admitted); });
  return admitted->get_future();
}

std::vector<int> Monitor::unattached() {
  auto ranks = std::make_shared<std::promise<std::vector<int>>>();
  protocol_->links.post([this, ranks] { ranks->set_value(protocol_->unattached()); });
  return ranks->get_future().get();
}

void Monitor::begin(Roster roster) {
  protocol_->links.post([this, roster = std::move(roster)] { protocol_->begin(roster); });
}

std::future<std::vector<std::string>> Monitor::exchange(std::string key, std::vector<int> members,
                                                        std::string value) {
  auto result = std::make_shared<std::promise<std::vector<std::string>>>();
  protocol_->links.post([this, key = std::move(key), members = std::move(members),
                         value = std::move(value),
                         result] { protocol_->exchange(key, members, value, result); });
  return result->get_future();
}

bool Monitor::start_failing(const Failure& failure) {
  const bool is_first = protocol_->status.record(failure);
  if (is_first) {
    protocol_->links.post([this, failure] { protocol_->spread(failure); });
  }
  return is_first;
}

void Monitor::fail(const Failure& failure) {
  if (start_failing(failure)) {
    // The caller is about to throw, which may end the process without a goodbye.
    protocol_->links.flush(kFlushLimit);
  }
}

void Monitor::report(std::optional<BlockedThread> blocked_thread) {
  protocol_->links.post(
      [this, blocked_thread = std::move(blocked_thread)] { protocol_->report(blocked_thread); });
}

void Monitor::report_overdue(WaitTarget target, double seconds) {
  protocol_->links.post(
      [this, target = std::move(target), seconds] { protocol_->report_overdue(target, seconds); });
}

void Monitor::announce(std::string key, std::string warning) {
  protocol_->links.post([this, key = std::move(key), warning = std::move(warning)] {
    protocol_->announce(key, warning);
  });
  protocol_->links.flush(kFlushLimit);
}

std::uint64_t Monitor::traffic() const {
  return protocol_->links.traffic();
}

void Monitor::leave() {
  std::call_once(protocol_->left, [this] {
    protocol_->links.post([this] { protocol_->say_goodbye(); });
    protocol_->links.flush(kFlushLimit);
    protocol_->links.stop();
    protocol_->status.record({Fault::Peer, "This process has left the job."});
  });
}

}  // namespace isograd
