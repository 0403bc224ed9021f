#include "compat/graph_observer.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/ones.h>

#include <vector>

#include "support/ranks.h"

namespace isograd::testing {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;

TEST(GraphObserver, SeesTheTermOfEachUseInTheOrderOfForward) {
  fork_ranks({1}, [](int) {
    const at::Tensor leaf = at::ones({}).set_requires_grad(true);
    const at::Tensor first = leaf * 2;
    const at::Tensor second = leaf * 5;
    const at::Tensor loss = second + first;
    const GraphObserver graph(loss);
    EXPECT_EQ(graph.count_uses(at::ones({}).set_requires_grad(true)), 0);
    std::vector<double> terms(graph.count_uses(leaf));
    for (std::size_t use = 0; use < terms.size(); ++use) {
      graph.observe_use(leaf, use,
                        [&, use](const at::Tensor& term) { terms[use] = term.item<double>(); });
    }
    loss.backward();
    EXPECT_THAT(terms, ElementsAre(2, 5));
    EXPECT_EQ(leaf.grad().item<double>(), 7);
  });
}

TEST(GraphObserver, FindsADtypeThatOnlyAnIntermediateResultHas) {
  fork_ranks({1}, [](int) {
    const at::Tensor leaf = at::ones({2}).set_requires_grad(true);
    const at::Tensor loss = leaf.to(at::kBFloat16).to(at::kFloat).sum();
    EXPECT_THAT(GraphObserver(loss).gradient_dtypes(), Contains(at::kBFloat16));
    EXPECT_TRUE(GraphObserver(loss.detach()).gradient_dtypes().empty());
  });
}

}  // namespace
}  // namespace isograd::testing
