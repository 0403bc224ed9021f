#include "elastic/network.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include "base/text.h"
#include "support/hosts.h"

namespace isograd::testing {

// The hosts know each other's hardware addresses for good, so that they forget none during a cut.
Network::Network() : name_(text("isograd-", ::getpid(), "-")) {
  exists_ = run_quietly(text(
      "set -e; n=", name_, "; ip netns add ${n}0; ip -n ${n}0 link add hub type bridge; ",
      "ip -n ${n}0 link set hub up; for i in 1 2 3; do ip netns add $n$i; ",
      "ip -n $n$i link add wire address 02:00:00:00:00:0$i type veth peer name port$i netns "
      "${n}0; ",
      "ip -n ${n}0 link set port$i master hub up; ip -n $n$i address add 10.0.0.$i/24 dev wire; ",
      "ip -n $n$i link set wire up; ip -n $n$i link set lo up; for j in 1 2 3; do ",
      "ip -n $n$i neighbour add 10.0.0.$j lladdr 02:00:00:00:00:0$j dev wire; done; done; ",
      "for i in 1 2 3; do for try in $(seq 100); do ",
      "ip -n $n$i link show wire | grep -q 'state UP' && break; sleep 0.05; done; done"));
}

Network::~Network() {
  run_quietly(text("for i in 0 1 2 3; do ip netns delete ", name_, "$i; done"));
}

void Network::enter(int host) const {
  enter_namespace(text(name_, host + 1));
}

void Network::cut_off(int host, bool is_cut) const {
  EXPECT_TRUE(run_quietly(
      text("ip -n ", name_, "0 link set port", host + 1, is_cut ? " nomaster" : " master hub")));
}

}  // namespace isograd::testing
