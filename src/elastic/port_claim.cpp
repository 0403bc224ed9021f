#include "elastic/port_claim.h"

#include <sys/socket.h>
#include <sys/un.h>

#include "base/text.h"

namespace isograd::elastic {
namespace {

/// Each claim takes the first of these names that is free. Further ranks of a host go without.
constexpr int kSlots = 64;

int make_socket() {
  return ::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
}

/// Whether `call`, which is `bind` or `connect`, succeeds with that name.
template <typename Call>
bool succeeds(Call call, const HiddenSocket& socket, std::uint16_t port, const std::string& slot) {
  sockaddr_un address{.sun_family = AF_UNIX};
  text("isograd/port/", port, "/", slot).copy(&address.sun_path[1], sizeof address.sun_path - 1);
  return call(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0;
}

template <typename Call>
bool succeeds_in_any_slot(Call call, const HiddenSocket& socket, std::uint16_t port) {
  for (int slot = 0; slot < kSlots; ++slot) {
    if (succeeds(call, socket, port, text(slot))) {
      return true;
    }
  }
  return false;
}

}  // namespace

PortClaim::PortClaim(std::uint16_t port) : port_(port), claim_(make_socket()) {
  succeeds_in_any_slot(::bind, claim_, port);
}

bool PortClaim::exists(std::uint16_t port) {
  return succeeds_in_any_slot(::connect, HiddenSocket(make_socket()), port);
}

bool PortClaim::try_take_turn() {
  return succeeds(::bind, turn_ ? *turn_ : turn_.emplace(make_socket()), port_, "turn");
}

}  // namespace isograd::elastic
