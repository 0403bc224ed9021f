#include <CLI/CLI.hpp>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <cstdint>
#include <iostream>
#include <span>
#include <string>

#include "base/text.h"
#include "checkpoint/export.h"
#include "checkpoint/inspect.h"
#include "cli/doctor.h"
#include "cli/program.h"
#include "cli/run.h"

namespace {

constexpr int kUsageStatus = 2;
constexpr int kMostRanks = 4096;
constexpr int kMostRestarts = 1'000'000;
constexpr double kLongestGrace = 86400;
constexpr std::int64_t kLargestShard = 1'000'000'000'000'000;

/// As `CLI::Range`, with a message that also fits a value that is no number at all.
template <typename Number>
CLI::Validator in_range(const char* kind, Number least, Number most) {
  const auto complaint = [=](const std::string& word) {
    Number value{};
    const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
    const bool valid = error == std::errc() && *end == '\0' && value >= least && value <= most;
    return valid ? ""
                 : isograd::text("expected ", kind, " from ", least, " to ", most, ", not '", word,
                                 "'");
  };
  return {complaint, ""};
}

/// How many of `arguments` are ours. The rest are `run`'s program and its arguments, which CLI11
/// must not see: it would take options from them and split values such as "[1,2]".
std::size_t own_argument_count(const CLI::App& run, std::span<char*> arguments) {
  if (arguments.size() < 2 || !run.check_name(arguments[1])) {
    return arguments.size();
  }
  std::size_t count = 2;
  while (count < arguments.size() && arguments[count][0] == '-') {
    const std::string word = arguments[count++];
    if (word == "--") {
      break;
    }
    const CLI::Option* option = run.get_option_no_throw(word);
    count += option != nullptr ? option->get_items_expected_min() : 0;
  }
  return std::min(count, arguments.size());
}

int dispatch(std::span<char*> arguments) {
  CLI::App app("Distributed training for LibTorch and PyTorch.", "isograd");
  app.set_version_flag("--version", "isograd " ISOGRAD_VERSION);

  isograd::cli::RunOptions options;
  double grace = 0;
  CLI::App& run = *app.add_subcommand("run", "Start the ranks of a job on this host");
  run.footer("The options are followed by PROGRAM [ARGUMENT...], which every rank runs.");
  run.add_option("-n,--ranks", options.ranks, "How many ranks to start")
      ->required()
      ->check(in_range("a whole number", 1, kMostRanks));
  run.add_option("--grace", grace,
                 "Seconds that ranks get to end, before SIGTERM and SIGKILL. By default 3, and "
                 "after SIGTERM 30 if the job uses should_stop")
      ->check(in_range("a number", 0.0, kLongestGrace));
  run.add_option("--min-ranks", options.min_ranks,
                 "The fewest ranks with which an ElasticTrainer goes on")
      ->check(in_range("a whole number", 1, kMostRanks));
  run.add_option("--max-restarts", options.max_restarts,
                 "How many of its lost ranks to replace, over the whole run")
      ->check(in_range("a whole number", 0, kMostRestarts));
  run.add_option("--trace", options.trace, "Write a timeline of all ranks, for Perfetto")
      ->type_name("FILE")
      ->check([](const std::string& path) { return path.empty() ? "expected a file's name" : ""; });

  std::string checkpoint;
  std::string output;
  isograd::checkpoint::ExportOptions export_options;
  std::int64_t max_shard_bytes = 0;
  CLI::App& exporter = *app.add_subcommand("export", "Write a checkpoint's model as safetensors");
  exporter.add_option("CHECKPOINT", checkpoint, "The folder that was saved")->required();
  exporter.add_option("OUTPUT", output, "The file to write, or the folder for shards")->required();
  exporter.add_option("--dtype", export_options.dtype, "Convert floating-point tensors to this")
      ->check(CLI::IsMember({"float16", "bfloat16", "float32", "float64"}));
  const CLI::Option* sharded =
      exporter
          .add_option("--max-shard-size", max_shard_bytes,
                      "Write shards of at most this size, such as 5GB, and their index")
          ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
          ->check(in_range("a size in bytes", std::int64_t{1}, kLargestShard))
          ->type_name("SIZE");
  exporter.add_flag("--tied-once", export_options.tied_once,
                    "Write a tied tensor under its first name alone");

  isograd::checkpoint::InspectOptions inspect_options;
  CLI::App& inspector = *app.add_subcommand("inspect", "List what a checkpoint holds");
  inspector.add_option("CHECKPOINT", checkpoint, "The folder that was saved")->required();
  inspector.add_flag("--json", inspect_options.json, "Print JSON");
  inspector.add_flag("--verify", inspect_options.verify, "Read all tensors, to find any damage");

  CLI::App& doctor = *app.add_subcommand("doctor", "Check a job's hosts, versions and all-reduce");
  doctor.footer("Start it in place of your program, as in `srun -n 8 isograd doctor`.");
  app.require_subcommand(0, 1);

  const std::size_t own = own_argument_count(run, arguments);
  try {
    app.parse(static_cast<int>(own), arguments.data());
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    std::cerr << "isograd: " << error.what() << ". See --help.\n";
    return kUsageStatus;
  }
  if (exporter.parsed()) {
    if (sharded->count() > 0) {
      export_options.max_shard_bytes = max_shard_bytes;
    }
    isograd::checkpoint::export_model(checkpoint, output, export_options);
    return 0;
  }
  if (inspector.parsed()) {
    const auto [report, is_damaged] = isograd::checkpoint::inspect(checkpoint, inspect_options);
    std::cout << report;
    return is_damaged ? 1 : 0;
  }
  if (doctor.parsed()) {
    return isograd::cli::doctor(ISOGRAD_VERSION);
  }
  if (!run.parsed()) {
    std::cerr << app.help();
    return kUsageStatus;
  }
  if (own == arguments.size()) {
    std::cerr << "isograd: run needs a program, as in `isograd run -n 2 ./train`.\n";
    return kUsageStatus;
  }
  if (options.min_ranks > options.ranks) {
    std::cerr << isograd::text("isograd: --min-ranks ", *options.min_ranks, " is more than the ",
                               options.ranks, " ranks of -n.\n");
    return kUsageStatus;
  }
  options.command.assign(arguments.begin() + own, arguments.end());
  if (run.count("--grace") > 0) {
    options.grace.to_end = options.grace.to_save =
        std::chrono::ceil<isograd::Milliseconds>(std::chrono::duration<double>(grace));
  }
  return isograd::cli::run(options);
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return dispatch({argv, static_cast<std::size_t>(argc)});
  } catch (const isograd::cli::ProgramError& error) {
    std::cerr << "isograd: " << error.what() << '\n';
    return error.status();
  } catch (const std::exception& error) {
    // In one piece, since ranks may share the stream.
    std::cerr << isograd::text("isograd: ", error.what(), '\n');
    return 1;
  }
}
