// Trains a byte-level GPT on all ranks, and then checks a step against one process.

#include <isograd/isograd.h>
#include <torch/torch.h>

#include <algorithm>
#include <cstdlib>
#include <exception>
#include <filesystem>
#include <iostream>
#include <limits>
#include <optional>
#include <stdexcept>
#include <thread>
#include <variant>

#include "batches.h"
#include "comparison.h"
#include "elastic.h"
#include "model.h"
#include "options.h"
#include "printable.h"
#include "progress.h"
#include "text.h"
#include "trainer.h"

namespace gpt {
namespace {

using torch::nn::Sequential;

/// Gives all ranks the same number of threads, because a kernel's rounding depends on it.
void agree_on_threads(const isograd::Group& world) {
  int threads = torch::get_num_threads();
  if (std::getenv("OMP_NUM_THREADS") == nullptr) {
    // The launcher has not shared out the cores, so each rank would take them all.
    const auto cores = static_cast<int>(std::thread::hardware_concurrency());
    threads = std::clamp(cores / world.size(), 1, threads);
  }
  const torch::Tensor fewest = torch::tensor(threads);
  world.all_reduce(fewest, isograd::ReduceOp::Min);
  torch::set_num_threads(fewest.item<int>());
}

/// Returns how many steps are done.
int resume(Trainer& trainer, const Options& options, const isograd::Group& world) {
  if (!options.checkpoint || !std::filesystem::exists(*options.checkpoint)) {
    return 0;
  }
  const int done = trainer.load(*options.checkpoint);
  if (world.rank() == 0) {
    std::cout << "Resuming after step " << done << '\n';
  }
  return done;
}

void train(Trainer& trainer, const Batches& batches, const Options& options,
           const isograd::Group& world) {
  const int done = resume(trainer, options, world);
  std::optional<Progress> progress;
  if (world.rank() == 0) {
    progress.emplace(done, options.steps, batches.tokens_per_step());
  }

  for (int step = done; step < options.steps; ++step) {
    const double loss = trainer.compute_gradients(batches, step);
    trainer.clip_gradients(1.0);
    trainer.update(learning_rate(options, step));
    if (options.checkpoint &&
        ((step + 1) % options.checkpoint_every == 0 || step + 1 == options.steps)) {
      trainer.save(*options.checkpoint, step + 1);
    }
    if (progress) {
      progress->advance(loss);
    }
  }
}

/// Gives `copy` the gradients that one process gets by accumulating every rank's share of `step`,
/// in rank order, and dividing once.
void recompute_alone(Sequential& copy, const Batches& batches, int step, int ranks) {
  for (int rank = 0; rank < ranks; ++rank) {
    loss_of(copy, Layers(), batches, step, rank, ranks).backward();
  }
  for (const auto& parameter : unique_parameters(copy)) {
    parameter->grad().div_(ranks);
  }
}

std::string counted(int count, const char* noun) {
  return c10::str(count, ' ', noun, count == 1 ? "" : "s");
}

void introduce(const Sequential& model, const Batches& batches, const isograd::Group& world) {
  std::int64_t elements = 0;
  for (const auto& parameter : unique_parameters(model)) {
    elements += parameter->numel();
  }
  std::cout << "Training " << elements << " parameters on " << batches.text_bytes()
            << " bytes: " << counted(world.size(), "rank") << " of "
            << counted(torch::get_num_threads(), "thread") << " over " << world.transport() << '\n'
            << std::flush;
}

/// The number of ranks that divide the batch, or the stages.
int data_ranks(const Options& options, const isograd::Group& world) {
  if (world.size() % (std::int64_t{options.tensor} * options.stages) != 0) {
    throw std::runtime_error(c10::str("--tensor ", options.tensor, " times --stages ",
                                      options.stages, " must divide the number of ranks, which is ",
                                      world.size(), "."));
  }
  const int ranks = world.size() / options.tensor;
  if (options.batch < ranks) {
    throw std::runtime_error(c10::str("--batch ", options.batch, " cannot be shared among ", ranks,
                                      " ranks. Pass at least --batch ", ranks, "."));
  }
  return ranks;
}

int run(const Options& options) {
  const Batches batches(options.text ? read_text(*options.text) : repository_text(), options);
  if (options.elastic) {
    return run_elastic(options, batches);
  }
  const isograd::Group world = isograd::init();
  const int shares = data_ranks(options, world);
  agree_on_threads(world);

  torch::manual_seed(options.seed);
  Trainer trainer(options, world);
  Sequential copy = make_model(options);
  if (world.rank() == 0) {
    introduce(copy, batches, world);
  }
  train(trainer, batches, options, world);

  // One more backward on all ranks, which rank 0 then repeats on its own.
  const int step = options.steps;
  trainer.compute_gradients(batches, step);
  const double norm = trainer.clip_gradients(std::numeric_limits<double>::infinity());
  trainer.copy_weights_to(copy);
  if (world.rank() != 0) {
    return EXIT_SUCCESS;
  }
  if (options.sample > 0) {
    std::cout << "\nA sample:\n\n" << printable(generate(copy, options)) << "\n\n";
  }
  recompute_alone(copy, batches, step, shares);
  // In the other layouts no rank has all gradients, but all know their norm.
  const bool whole = options.shard < 2 && options.stages == 1 && options.tensor == 1;
  const Comparison comparison = whole ? compare_gradients(*trainer.model(), *copy)
                                      : compare_norms(norm, unique_parameters(copy).values());
  std::cout << (whole ? "Gradients of " : "Gradient norm of ") << counted(world.size(), "rank")
            << " against one process: " << comparison << '\n';
  return comparison.verdict == Comparison::Verdict::Different ? EXIT_FAILURE : EXIT_SUCCESS;
}

int fail(const char* message) {
  std::cerr << c10::str("gpt: ", message, '\n');  // In one piece, as all ranks may write at once.
  return EXIT_FAILURE;
}

}  // namespace
}  // namespace gpt

int main(int argc, char** argv) {
  try {
    const auto parsed = gpt::parse_options(argc, argv);
    if (const int* status = std::get_if<int>(&parsed)) {
      return *status;
    }
    return gpt::run(std::get<gpt::Options>(parsed));
  } catch (const c10::Error& error) {
    return gpt::fail(error.what_without_backtrace());
  } catch (const std::exception& error) {
    return gpt::fail(error.what());
  }
}
