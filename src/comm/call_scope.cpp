#include "comm/call_scope.h"

#include "comm/device_router.h"
#include "comm/transport.h"

namespace isograd {

const GroupInfo& CallScope::info() const {
  return router_.info();
}

void CallScope::perform(const Operation& operation) const {
  router_.perform(operation, call(operation));
}

PiecewiseTransport* CallScope::piecewise() const {
  return router_.host().piecewise();
}

}  // namespace isograd
