#pragma once

#include <torch/torch.h>

#include <memory>
#include <string>
#include <vector>

#include "layers.h"
#include "options.h"

namespace gpt {

/// A freshly initialised GPT: an embedding, `options.layers` blocks, and a head that shares the
/// embedding's weight. It maps [sequences, positions] bytes to [sequences, positions, 256] logits,
/// or to this rank's range of those if `layers` are split.
torch::nn::Sequential make_model(const Options& options, const Layers& layers = {});

std::vector<std::shared_ptr<torch::nn::Module>> blocks_of(const torch::nn::Sequential& model);

/// As `named_parameters()`, but the tied weight appears only under its first name. An optimizer
/// that was given it twice would update it twice.
torch::OrderedDict<std::string, torch::Tensor> unique_parameters(
    const torch::nn::Sequential& model);

/// Draws `options.sample` bytes from a model that is not split, starting on a new line.
std::string generate(torch::nn::Sequential& model, const Options& options);

}  // namespace gpt
