#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>

namespace gpt {

/// The command line. `gpt --help` describes each field.
struct Options {
  std::optional<std::string> text;
  int steps = 600;
  int batch = 24;
  int context = 48;
  int layers = 2;
  int width = 96;
  int heads = 4;
  double learning_rate = 4e-3;
  int sample = 400;
  std::uint32_t seed = 0;
  int shard = 0;
  int stages = 1;
  int tensor = 1;
  std::optional<std::string> checkpoint;
  int checkpoint_every = 50;
  bool elastic = false;
};

/// The learning rate rises over the first tenth of the run, under a cosine that falls to a tenth of
/// the peak.
double learning_rate(const Options& options, int step);

/// Returns the options or, after printing the help or a complaint, the status to exit with.
std::variant<Options, int> parse_options(int argc, char** argv);

}  // namespace gpt
