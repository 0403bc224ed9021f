#pragma once

#include <isograd/isograd.h>
#include <torch/torch.h>

#include <filesystem>
#include <source_location>
#include <stdexcept>
#include <string>

namespace release {

inline constexpr int kRanks = 3;

/// Each is collective over the three ranks, and throws if a value is wrong.
void check_collectives(const isograd::Group& world);
void check_data_parallel(const isograd::Group& world);
void check_sharding(const isograd::Group& world);
void check_checkpoints(const isograd::Group& world, const std::filesystem::path& folder);
void check_pipelines(const isograd::Group& world, const std::filesystem::path& folder);
void check_verify(const isograd::Group& world);
void check_rpc(const isograd::Group& world);
void check_jobs(const isograd::Group& world, const std::filesystem::path& folder);

using Place = std::source_location;

inline void expect(bool holds, const Place& place = Place::current()) {
  if (!holds) {
    throw std::logic_error(std::string(place.file_name()) + ":" + std::to_string(place.line()) +
                           ": the check fails");
  }
}

inline void expect_close(const at::Tensor& actual, const at::Tensor& wanted,
                         const Place& place = Place::current()) {
  expect(actual.defined() && actual.sizes() == wanted.sizes(), place);
  expect(at::allclose(actual.to(at::kDouble), wanted.to(at::kDouble), 1e-6, 1e-9), place);
}

template <typename Error, typename Action>
void expect_throws(Action action, const Place& place = Place::current()) {
  bool thrown = false;
  try {
    action();
  } catch (const Error&) {
    thrown = true;
  }
  expect(thrown, place);
}

/// Three linear layers in float64, with a tanh after each but the last.
inline torch::nn::Sequential make_model(int seed = 0) {
  namespace nn = torch::nn;
  torch::manual_seed(seed);
  nn::Sequential model(nn::Linear(4, 4), nn::Tanh(), nn::Linear(4, 4), nn::Tanh(),
                       nn::Linear(4, 4));
  model->to(at::kDouble);
  return model;
}

/// Values that differ between batches and between elements.
inline at::Tensor inputs_of(int batch, int rows = 6) {
  return (at::arange(rows * 4, at::kDouble).square() + batch).sin().view({rows, 4});
}

inline at::Tensor targets_of(int batch, int rows = 6) {
  return inputs_of(batch + 100, rows);
}

inline at::Tensor loss_of(torch::nn::Sequential& model, int batch, int rows = 6) {
  return at::mse_loss(model->forward(inputs_of(batch, rows)), targets_of(batch, rows));
}

/// One process's backward pass for a step in which rank `r` has the batch `first + r`.
inline void backward_alone(torch::nn::Sequential& model, int first, int ranks = kRanks) {
  for (int rank = 0; rank < ranks; ++rank) {
    (loss_of(model, first + rank) / ranks).backward();
  }
}

inline void expect_same_weights(const torch::nn::Module& model, const torch::nn::Module& alone,
                                const Place& place = Place::current()) {
  const auto actual = model.named_parameters();
  for (const auto& wanted : alone.named_parameters()) {
    expect_close(actual[wanted.key()], wanted.value(), place);
  }
}

inline void expect_same_gradients(const torch::nn::Module& model, const torch::nn::Module& alone,
                                  const Place& place = Place::current()) {
  const auto actual = model.named_parameters();
  for (const auto& wanted : alone.named_parameters()) {
    expect_close(actual[wanted.key()].grad(), wanted.value().grad(), place);
  }
}

}  // namespace release
