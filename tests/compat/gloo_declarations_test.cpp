#include <ATen/ATen.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include <chrono>
#include <future>

#include "base/network.h"
#include "compat/gloo_abort.h"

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

TEST(GlooAbort, EndsACallThatWaitsForARankThatNeverComes) {
  const auto store = c10::make_intrusive<c10d::HashStore>();
  const auto connect = [&](int rank) {
    const auto options = c10d::ProcessGroupGloo::Options::create(std::chrono::seconds(200));
    options->threads = 1;
    options->devices.push_back(c10d::ProcessGroupGloo::createDeviceForHostname(kLoopback));
    return c10::make_intrusive<c10d::ProcessGroupGloo>(store, rank, 2, options);
  };
  auto connecting = std::async(std::launch::async, connect, 1);
  const c10::intrusive_ptr<c10d::Backend> group = connect(0);
  const auto idle = connecting.get();

  std::vector<at::Tensor> tensors{at::ones({3})};
  const auto work = group->allreduce(tensors);
  EXPECT_TRUE(abort_gloo(*group));
  EXPECT_THAT([&] { work->wait(); },
              ::testing::ThrowsMessage<std::exception>(::testing::HasSubstr("The job has failed")));
}

}  // namespace
}  // namespace isograd::testing
