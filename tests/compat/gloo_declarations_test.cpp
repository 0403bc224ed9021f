#include <ATen/ATen.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include <chrono>

#include "base/network.h"

namespace isograd::testing {
namespace {

// The library's constructor writes the members, and inline code reads them here. The two disagree
// if the header comes to hold one of Gloo's types by value.
TEST(GlooDeclarations, GiveTheProcessGroupTheLayoutThatLibTorchHas) {
  const auto options = c10d::ProcessGroupGloo::Options::create(std::chrono::seconds(60));
  options->threads = 1;
  options->devices.push_back(c10d::ProcessGroupGloo::createDeviceForHostname(kLoopback));
  const auto group = c10::make_intrusive<c10d::ProcessGroupGloo>(
      c10::make_intrusive<c10d::HashStore>(), 0, 1, options);
  EXPECT_EQ(group->getOptions().get(), options.get());

  at::Tensor input = at::arange(3, at::kFloat);
  at::Tensor output = at::zeros({3});
  static_cast<c10d::Backend&>(*group)._allgather_base(output, input)->wait();
  EXPECT_TRUE(output.equal(input));
}

}  // namespace
}  // namespace isograd::testing
