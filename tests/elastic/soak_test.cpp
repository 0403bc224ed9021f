// With ISOGRAD_SOAK=1 these run 500 jobs between them, and otherwise 24.

#include <gtest/gtest.h>

#include <iostream>

#include "base/settings.h"
#include "elastic/chaos.h"

namespace isograd::testing {
namespace {

constexpr unsigned kParts = 4;

/// The seeds of one part, which has all levels.
void run_jobs(unsigned part, unsigned in_soak, unsigned in_short, const Network* network) {
  const unsigned count = (variable("ISOGRAD_SOAK") == "1" ? in_soak : in_short) / kParts;
  unsigned same = 0;
  for (unsigned seed = part * count; seed < (part + 1) * count; ++seed) {
    same += run_chaotic_job(seed, network) == JobEnd::SameBits ? 1 : 0;
  }
  std::cout << same << " of " << count << " jobs ended with the bits of one process.\n";
}

class ElasticSoak : public ::testing::TestWithParam<unsigned> {};

TEST_P(ElasticSoak, OnOneHost) {
  run_jobs(GetParam(), 360, 16, nullptr);
}

TEST_P(ElasticSoak, OnThreeHosts) {
  const Network network;
  if (!network.exists()) {
    ASSERT_NE(variable("ISOGRAD_REQUIRE_HOSTS"), "1") << "Network namespaces could not be made.";
    GTEST_SKIP() << "This needs iproute2 and the right to make network namespaces.";
  }
  run_jobs(GetParam(), 140, 8, &network);
}

INSTANTIATE_TEST_SUITE_P(Parts, ElasticSoak, ::testing::Range(0U, kParts));

}  // namespace
}  // namespace isograd::testing
