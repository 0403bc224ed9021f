#include <ATen/ATen.h>

#include "comm/conformance.h"

namespace isograd::testing {
namespace {

using ::testing::HasSubstr;

TEST_P(Conformance, BadArgumentsAreRefusedAndLeaveTheGroupUsable) {
  on_ranks({2}, [](const Group& world) {
    const at::Tensor two = at::ones({2});
    const at::Tensor three = at::ones({3});
    const at::Tensor four = at::ones({4});
    const std::vector<std::pair<const char*, std::function<void()>>> mistakes{
        {"undefined", [&] { world.all_reduce({}); }},
        {"dense tensors", [&] { world.all_reduce(two.to_sparse()); }},
        {"dense tensors", [&] { world.all_reduce(two.to(at::kMeta)); }},
        {"share memory", [&] { world.all_reduce(two.expand({2, 2})); }},
        {"average of bool", [&] { world.all_reduce(two.to(at::kBool), ReduceOp::Average); }},
        {"got rank 2", [&] { world.broadcast(two, 2); }},
        {"got rank -1", [&] { static_cast<void>(world.reduce_async(two, -1)); }},
        {"4 float32, but got 3", [&] { world.all_gather(three, two); }},
        {"but got 4 float64", [&] { world.reduce_scatter(two, four.to(at::kDouble)); }},
        {"but got 3", [&] { world.gather(three, two, 0); }},
        {"undefined", [&] { world.scatter(two, {}, 0); }},
        {"3 rows evenly", [&] { world.all_to_all(three, three); }},
        {"add up to 4", [&] { world.all_to_all(four, four, {1, 2}, {2, 2}); }},
        {"add up to 4", [&] { world.all_to_all(four, four, {2, 2}, {5, -1}); }},
        {"another rank", [&] { world.send(two, 0); }},
        {"got rank -1", [&] { world.recv(two, -1); }},
        {"tag -1", [&] { world.send(two, 1, -1); }},
        {"tag 1073741824", [&] { world.recv(two, 1, 1 << 30); }},
        {"negative", [&] { static_cast<void>(world.empty({-1})); }}};
    for (const auto& [words, mistake] : mistakes) {
      if (world.rank() == 0) {
        EXPECT_THAT(error_of<UsageError>(mistake), HasSubstr(words));
      }
    }
    world.all_reduce(two);
    EXPECT_TRUE(two.equal(at::full({2}, 2.0)));
  });
}

}  // namespace
}  // namespace isograd::testing
