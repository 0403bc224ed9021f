#include "options.h"

#include <CLI/CLI.hpp>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

namespace gpt {

double learning_rate(const Options& options, int step) {
  const double done = (step + 1.0) / options.steps;
  const double decay = 0.55 + (0.45 * std::cos(std::numbers::pi * done));
  return options.learning_rate * std::min(1.0, 10 * done) * decay;
}

std::variant<Options, int> parse_options(int argc, char** argv) {
  Options options;
  CLI::App app("Trains a byte-level GPT on all ranks, and checks a step against one process.");
  app.option_defaults()->always_capture_default();
  const auto add_count = [&](const char* name, int& value, int least, const char* description) {
    app.add_option(name, value, description)
        ->check(CLI::Range(least, std::numeric_limits<int>::max()).description(""));
  };
  app.add_option("--text", options.text, "What to learn (default: isograd's own docs and code)")
      ->type_name("FILE");
  add_count("--steps", options.steps, 1, "Optimizer steps");
  add_count("--batch", options.batch, 1, "Sequences in a step, over all ranks");
  add_count("--context", options.context, 1, "Bytes in a sequence");
  add_count("--layers", options.layers, 1, "Transformer blocks");
  add_count("--width", options.width, 1, "Features at each position");
  add_count("--heads", options.heads, 1, "Attention heads");
  add_count("--sample", options.sample, 0, "Bytes to generate after training");
  app.add_option("--learning-rate", options.learning_rate, "AdamW's peak learning rate")
      ->check(CLI::Range(0.0, 1.0).description(""));
  app.add_option("--seed", options.seed, "Selects the initial weights, the batches and the sample");
  app.add_option("--shard", options.shard,
                 "Shard the optimizer's state (1), the gradients too (2, if no level is given), or "
                 "the weights too (3)")
      ->type_name("LEVEL")
      ->expected(0, 1)
      ->default_str("2")
      ->check(CLI::Range(0, 3).description(""));
  add_count("--stages", options.stages, 1, "Pipeline stages, of which the ranks form replicas");
  add_count("--tensor", options.tensor, 1, "Ranks among which each layer's weights are split");
  app.add_option("--checkpoint", options.checkpoint,
                 "Save to this folder, and resume from it if it exists")
      ->type_name("FOLDER");
  add_count("--checkpoint-every", options.checkpoint_every, 1, "Steps between checkpoints");
  app.add_flag("--elastic", options.elastic,
               "Kill a rank on the way, and compare the final weights with those of one process")
      ->excludes("--stages")
      ->excludes("--tensor")
      ->excludes("--checkpoint");

  try {
    app.parse(argc, argv);
    if (options.width % options.heads != 0) {
      throw CLI::ValidationError("--width " + std::to_string(options.width) +
                                 " must be a multiple of --heads " + std::to_string(options.heads));
    }
    if (options.tensor > options.width) {
      throw CLI::ValidationError("--tensor " + std::to_string(options.tensor) +
                                 " must not exceed --width " + std::to_string(options.width));
    }
  } catch (const CLI::ParseError& error) {
    return app.exit(error);
  }
  return options;
}

}  // namespace gpt
