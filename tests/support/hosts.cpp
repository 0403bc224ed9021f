#include "support/hosts.h"

#include <fcntl.h>
#include <sched.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <stdexcept>
#include <vector>

#include "base/descriptor.h"
#include "base/text.h"

namespace isograd::testing {

bool run_quietly(const std::string& script) {
  // NOLINTNEXTLINE(bugprone-command-processor, concurrency-mt-unsafe): fixed commands.
  return std::system(("exec 2>/dev/null; " + script).c_str()) == 0;
}

Hosts::Hosts() : name_(text("isograd-", ::getpid(), "-")) {
  exist_ = run_quietly(
      text("set -e; n=", name_, "; ip netns add ${n}1; ip netns add ${n}2; ",
           "ip -n ${n}1 link add wire type veth peer name wire netns ${n}2; for i in 1 2; do ",
           "ip -n $n$i address add 10.0.0.$i/24 dev wire; ip -n $n$i link set wire up; ",
           "ip -n $n$i link set lo up; done"));
}

Hosts::~Hosts() {
  run_quietly(text("for i in 1 2; do ip netns delete ", name_, "$i; done"));
}

void Hosts::enter(int host) const {
  enter_namespace(text(name_, host + 1));
}

void enter_namespace(const std::string& name) {
  const Descriptor space(::open(text("/var/run/netns/", name).c_str(), O_RDONLY));
  if (::setns(space.get(), CLONE_NEWNET) != 0) {
    // Going on would use the machine's own network.
    std::abort();
  }
}

void Hosts::cut() {
  if (!run_quietly("ip link set wire down")) {
    throw std::runtime_error("The wire could not be cut.");
  }
}

std::int64_t Hosts::bytes_between() {
  std::ifstream table("/proc/net/dev");
  for (std::string word; table >> word && word != "wire:";) {
  }
  std::vector<std::int64_t> counters(9);
  for (std::int64_t& counter : counters) {
    table >> counter;
  }
  return counters.front() + counters.back();
}

}  // namespace isograd::testing
