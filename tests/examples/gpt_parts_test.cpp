#include <gtest/gtest.h>
#include <torch/torch.h>

#include <cmath>
#include <numeric>
#include <string>
#include <vector>

#include "batches.h"
#include "comparison.h"
#include "model.h"
#include "printable.h"

namespace gpt {
namespace {

using Verdict = Comparison::Verdict;

std::string all_byte_values() {
  std::string text(256, '\0');
  std::iota(text.begin(), text.end(), '\0');
  return text;
}

TEST(GptBatches, SharesMakeUpTheSameGlobalBatchOnAnyNumberOfRanks) {
  const Batches batches(all_byte_values(), {.batch = 7, .context = 5});
  const Batch whole = batches.share(3, 0, 1);
  EXPECT_TRUE(whole.targets.equal(whole.inputs + 1));
  EXPECT_FALSE(whole.inputs.equal(batches.share(4, 0, 1).inputs));
  for (const int ranks : {2, 3, 7}) {
    std::vector<torch::Tensor> shares(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      shares[rank] = batches.share(3, rank, ranks).inputs;
    }
    EXPECT_TRUE(torch::cat(shares).equal(whole.inputs)) << ranks << " ranks";
  }
}

TEST(GptBatches, TheShortestTextHoldsOneSequenceAndItsLastTarget) {
  const Options options{.batch = 1, .context = 3};
  EXPECT_EQ(Batches("abcd", options).share(0, 0, 1).targets[0][2].item<int>(), 'd');
  EXPECT_THROW(Batches("abc", options), std::runtime_error);
}

TEST(GptModel, TheHeadSharesTheEmbedding) {
  const torch::nn::Sequential model = make_model({});
  const auto parameters = model->named_parameters();
  EXPECT_TRUE(parameters["head.bytes"].is_same(parameters["embedding.bytes"]));
  EXPECT_EQ(unique_parameters(model).size(), parameters.size() - 1);
}

TEST(GptModel, TheWeightsHaveTheNamesThatSavedCheckpointsUse) {
  std::vector<std::string> expected{"embedding.bytes", "embedding.positions"};
  for (const std::string layer :
       {"block0.attend.0", "block0.attend.1.input", "block0.attend.1.output", "block0.mlp.0",
        "block0.mlp.1", "block0.mlp.3", "head.norm"}) {
    expected.insert(expected.end(), {layer + ".weight", layer + ".bias"});
  }
  EXPECT_EQ(unique_parameters(make_model({.layers = 1})).keys(), expected);
}

/// Compares gradients of all ones with a copy in which one element is `changed`.
Comparison compare_with(float changed) {
  const torch::nn::Linear actual(2, 2);
  const torch::nn::Linear expected(2, 2);
  for (const auto& model : {actual, expected}) {
    for (const torch::Tensor& parameter : model->parameters()) {
      parameter.mutable_grad() = torch::ones_like(parameter);
    }
  }
  actual->bias.grad()[1] = changed;
  return compare_gradients(*actual, *expected);
}

TEST(GptComparison, TellsIdentityFromRoundingFromError) {
  EXPECT_EQ(compare_with(1).verdict, Verdict::BitIdentical);
  EXPECT_EQ(compare_with(std::nextafter(1.0F, 2.0F)).verdict, Verdict::WithinRounding);
  EXPECT_EQ(compare_with(1.001F).verdict, Verdict::Different);
  EXPECT_EQ(compare_with(NAN).verdict, Verdict::Different);
  EXPECT_EQ(c10::str(compare_with(1.5F)), "DIFFERENT (the largest difference is 0.5, in bias)");
}

TEST(GptSample, KeepsTextAndDropsWhatATerminalWouldMisread) {
  EXPECT_EQ(printable("a\tb\né€😀"), "a\tb\né€😀");
  EXPECT_EQ(printable("\x1b[2J\r\a\x7f\xc2\x9b"), "[2J");
  // A stray continuation, an overlong form, a surrogate, a code too large, and two cut short.
  EXPECT_EQ(printable("\x80-\xc0\xaf-\xed\xa0\x80-\xf4\x90\x80\x80-\xe2\x82-\xe2"), "-----");
}

}  // namespace
}  // namespace gpt
