#include "batches.h"

#include <random>
#include <stdexcept>
#include <utility>

namespace gpt {

Batches::Batches(std::string text, const Options& options)
    : text_(std::move(text)),
      sequences_(options.batch),
      context_(options.context),
      seed_(options.seed) {
  if (text_bytes() <= context_) {
    throw std::runtime_error(c10::str("The text is too short: --context ", context_, " needs ",
                                      context_ + 1, " bytes, and it has ", text_bytes(),
                                      ". Pass a longer text or a smaller --context."));
  }
}

Batch Batches::share(int step, int rank, int ranks) const {
  const std::int64_t first = sequences_ * rank / ranks;
  const std::int64_t count = (sequences_ * (rank + 1) / ranks) - first;
  std::string bytes;
  for (std::int64_t index = first; index < first + count; ++index) {
    bytes.append(text_, start_of(step, index), context_ + 1);
  }
  const torch::Tensor rows =
      torch::from_blob(bytes.data(), {count, context_ + 1}, torch::kByte).to(torch::kLong);
  return {.inputs = rows.narrow(1, 0, context_), .targets = rows.narrow(1, 1, context_)};
}

std::int64_t Batches::start_of(int step, std::int64_t index) const {
  // The standard fixes the output of these two, unlike that of its distributions.
  std::seed_seq key{std::int64_t{seed_}, std::int64_t{step}, index};
  std::mt19937_64 random(key);
  return static_cast<std::int64_t>(random() % static_cast<std::uint64_t>(text_bytes() - context_));
}

}  // namespace gpt
