#include "job/status.h"

#include <isograd/error.h>

namespace isograd {

bool Status::record(const Failure& failure) {
  const std::scoped_lock lock(mutex_);
  if (failed()) {
    return false;
  }
  failure_ = failure;
  failed_.store(true, std::memory_order_release);
  return true;
}

void Status::raise() const {
  switch (failure_.fault) {
    case Fault::Mismatch:
      throw MismatchError(failure_.message);
    case Fault::Timeout:
      throw TimeoutError(failure_.message);
    case Fault::Peer:
      break;
  }
  throw PeerError(failure_.message);
}

bool Status::record_departure(int rank, Presence how) {
  Presence expected = Presence::Here;
  return presence_[rank].compare_exchange_strong(expected, how);
}

}  // namespace isograd
