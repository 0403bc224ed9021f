#include "data_parallel/twins.h"

namespace isograd::testing {
namespace {

TEST_P(InEveryMode, DtypesMayBeMixed) {
  const auto factory = [] {
    auto net = std::make_shared<Net>(std::vector<std::string>{"adapter"});
    net->register_parameter("base", at::randn({4, 4}, at::kHalf), /*requires_grad=*/false);
    net->register_parameter("double", at::randn({4, 4}, at::kDouble));
    net->register_parameter("complex", at::randn({3}, at::kComplexFloat));
    net->register_parameter("scalar", at::randn({}));
    net->register_parameter("empty", at::randn({0, 4}));
    net->register_parameter("integers", at::randint(9, {4}, at::kLong), /*requires_grad=*/false);
    return net;
  };
  run(2, factory, [](Twins& twins) {
    for (int step = 0; step < 3; ++step) {
      twins.step([&](Net& net, int rank) {
        (net.loss({"base", "adapter", "double"}, batch(rank, step)) * net["scalar"] +
         (net["complex"].conj() * batch(rank, step, {3})).abs().sum() + net["empty"].sum())
            .backward();
      });
    }
  });
}

TEST_P(InEveryMode, StridesAreKept) {
  const auto factory = [] {
    auto net = std::make_shared<Net>();
    const auto format = at::MemoryFormat::ChannelsLast;
    net->register_parameter("3x3", (at::randn({4, 2, 3, 3}) / 9).contiguous(format));
    net->register_parameter("1x1", (at::randn({4, 4, 1, 1}) / 9).to(format));
    net->register_parameter("transposed", at::randn({4, 4}).t());
    net->register_parameter("gaps", at::randn({4, 8}).slice(1, 0, 8, 2));
    return net;
  };
  run(3, factory, [](Twins& twins) {
    for (int step = 0; step < 3; ++step) {
      twins.step([&](Net& net, int rank) {
        const at::Tensor image =
            at::conv2d(at::conv2d(batch(rank, step, {1, 2, 4, 4}), net["3x3"]), net["1x1"]);
        net.loss({"transposed", "gaps"}, image.reshape({4, 4})).backward();
      });
    }
  });
}

TEST_P(InEveryMode, SparseGradientsStaySparse) {
  const auto factory = [] {
    auto net = std::make_shared<Net>(std::vector<std::string>{"a"});
    net->register_parameter("common", at::randn({20, 4}));
    net->register_parameter("rare", at::randn({20, 4}));
    return net;
  };
  run(3, factory, [](Twins& twins) {
    twins.exact = false;
    // "rare" is used by no rank, by one, densely by one and sparsely by another, and sparsely
    // again.
    for (int step = 0; step < 5; ++step) {
      twins.step([&](Net& net, int rank) {
        const at::Tensor rows =
            at::tensor({rank, 2 * rank, 7, step}, at::kLong).narrow(0, 0, rank + 2);
        const auto look_up = [&](const char* table, bool sparse) {
          return at::embedding(net[table], rows, -1, false, sparse);
        };
        at::Tensor input = look_up("common", true);
        if (step > 0 && rank == 1) {
          input = input + look_up("rare", true);
        } else if (step == 2 && rank == 2) {
          input = input + look_up("rare", false);
        }
        net.loss({"a"}, input).backward();
      });
      EXPECT_TRUE((*twins.model)["common"].grad().is_sparse());
    }
  });
}

TEST_P(InEveryMode, NarrowFloatsAreSummedInThirtyTwoBits) {
  const auto factory = [] {
    auto net = std::make_shared<Net>();
    net->register_parameter("first", at::ones({40}, at::kHalf));
    net->register_parameter("second", at::ones({40}, at::kHalf));
    return net;
  };
  run(4, factory, [](Twins& twins) {
    Net& net = *twins.model;
    for (const double value : {30000.0, 30000.0, 6e-8}) {
      const at::Tensor gradient = at::full({40}, value, at::kHalf);
      net.zero_grad();
      (net["first"] * net["second"]).backward(gradient);
      EXPECT_TRUE(net["first"].grad().equal(gradient));
      EXPECT_TRUE(net["second"].grad().equal(gradient));
    }
  });
}

}  // namespace
}  // namespace isograd::testing
