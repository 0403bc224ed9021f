#include "cli/doctor.h"

#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <isograd/init.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/version.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <iomanip>
#include <iostream>
#include <map>
#include <sstream>
#include <string>
#include <vector>

#include "base/network.h"
#include "base/settings.h"
#include "base/text.h"
#include "comm/communicator.h"
#include "job/job.h"

namespace isograd::cli {
namespace {

using Row = std::vector<std::string>;
using Lines = std::vector<std::string>;
using Microseconds = std::chrono::duration<double, std::micro>;

constexpr std::chrono::minutes kDoctorTimeout{1};
/// The summed values run from 1 to this prime, so that a float holds their sum over any job
/// exactly.
constexpr int kPeriod = 251;

struct AllReduceCheck {
  const char* name;
  std::int64_t elements;
  int rounds;
};
constexpr std::array kChecks{AllReduceCheck{"1 KiB", 1 << 8, 50},
                             AllReduceCheck{"16 MiB", 1 << 22, 5}};

/// Collective. Returns every rank's row. It uses the job's control connections, so it does not
/// depend on the transport under test.
std::vector<Row> gather(const Group& world, const std::string& subject, const Row& own) {
  std::string packed;
  for (const std::string& cell : own) {
    packed += text(std::quoted(cell), " ");
  }
  Job& job = Internals::comm(world)->job();
  std::vector<Row> rows;
  for (const std::string& value : job.exchange("doctor/" + subject, job.everyone(), packed)) {
    std::istringstream cells(value);
    for (std::string& cell : rows.emplace_back(own.size())) {
      cells >> std::quoted(cell);
    }
  }
  return rows;
}

std::string table(const Row& titles, std::vector<Row> rows) {
  rows.insert(rows.begin(), titles);
  std::vector<std::size_t> widths(titles.size());
  for (const Row& row : rows) {
    for (std::size_t column = 0; column < row.size(); ++column) {
      widths[column] = std::max(widths[column], row[column].size());
    }
  }
  std::string lines;
  for (const Row& row : rows) {
    for (std::size_t column = 0; column + 1 < row.size(); ++column) {
      lines += row[column] + std::string(widths[column] - row[column].size() + 2, ' ');
    }
    lines += row.back() + '\n';
  }
  return lines;
}

/// The version of the LibTorch that was loaded, followed by the one built for if they differ.
std::string torch_version() {
  const std::uint64_t packed = aoti_torch_abi_version();
  const std::string loaded =
      text(packed >> 56, ".", (packed >> 48) & 255, ".", (packed >> 40) & 255);
  const std::string built =
      text(TORCH_VERSION_MAJOR, ".", TORCH_VERSION_MINOR, ".", TORCH_VERSION_PATCH);
  return loaded == built ? loaded : text(loaded, " (built for ", built, ")");
}

void compare_versions(const std::string& name, const std::vector<Row>& rows, std::size_t column,
                      Lines& problems) {
  std::map<std::string, std::vector<int>> holders;
  for (int rank = 0; rank < std::ssize(rows); ++rank) {
    holders[rows[rank][column]].push_back(rank);
  }
  if (holders.size() == 1) {
    return;
  }
  std::string list;
  for (const auto& [version, ranks] : holders) {
    list += text(list.empty() ? "" : "; ", version, " on ", rank_list(ranks));
  }
  problems.push_back(text("The versions of ", name, " differ between ranks: ", list,
                          ". Install the same on every host."));
}

/// Collective. Returns the table of the ranks.
std::string survey(const Group& world, std::string_view version, Lines& problems) {
  const Row titles{"rank", "host", "address", "transport", "isograd", "LibTorch"};
  const std::vector<Row> rows =
      gather(world, "ranks",
             {text(world.rank()), host_name(), Internals::comm(world)->job().address(),
              text(world.transport()), text(version), torch_version()});
  for (const std::size_t column : {titles.size() - 2, titles.size() - 1}) {
    compare_versions(titles[column], rows, column, problems);
  }
  return table(titles, rows);
}

struct Measurement {
  Microseconds median{};
  /// The first wrong element, if there was one.
  std::string fault;
};

/// Collective. Terms differ between neighbouring elements, ranks and rounds, so that data which is
/// misplaced or stale shows.
Measurement measure(const Group& world, const AllReduceCheck& check) {
  const at::Tensor phases = at::arange(check.elements + 2 * kPeriod, at::kInt) % kPeriod;
  const at::Tensor terms = (phases + 1).to(at::kFloat);
  const at::Tensor period_sums = at::zeros({kPeriod}, at::kFloat);
  for (int rank = 0; rank < world.size(); ++rank) {
    period_sums.add_(terms.narrow(0, rank % kPeriod, kPeriod));
  }
  const at::Tensor sums = period_sums.index_select(0, phases);

  Measurement result;
  std::vector<Microseconds> times;
  const at::Tensor tensor = at::empty({check.elements}, at::kFloat);
  for (int round = 0; round < check.rounds; ++round) {
    tensor.copy_(terms.narrow(0, world.rank() % kPeriod + round, check.elements));
    world.barrier();
    const Clock::time_point start = Clock::now();
    world.all_reduce(tensor);
    times.emplace_back(Clock::now() - start);

    const at::Tensor expected = sums.narrow(0, round, check.elements);
    if (result.fault.empty() && !tensor.equal(expected)) {
      const auto index = tensor.ne(expected).nonzero()[0].item<std::int64_t>();
      result.fault =
          text(std::setprecision(9), "element ", index, " is ", tensor[index].item<float>(),
               " instead of ", expected[index].item<float>());
    }
  }
  std::ranges::sort(times);
  result.median = times[times.size() / 2];
  return result;
}

/// Collective. Returns a line with the verdict and the slowest rank's time.
std::string try_all_reduce(const Group& world, const AllReduceCheck& check, Lines& problems) {
  const Measurement own = measure(world, check);
  const std::vector<Row> rows = gather(world, check.name, {text(own.median.count()), own.fault});
  double slowest = 0;
  std::vector<int> wrong;
  for (int rank = 0; rank < world.size(); ++rank) {
    slowest = std::max(slowest, std::stod(rows[rank][0]));
    if (!rows[rank][1].empty()) {
      wrong.push_back(rank);
    }
  }
  if (!wrong.empty()) {
    problems.push_back(text("The all-reduce of ", check.name, " gave a wrong sum on ",
                            rank_list(wrong), ". On rank ", wrong.front(), ", ",
                            rows[wrong.front()][1], ". Do not train on these hosts."));
  }
  return text("all-reduce of ", std::setw(6), check.name, ": ", wrong.empty() ? "correct" : "WRONG",
              ", ", std::fixed, std::setprecision(3), slowest / 1000, " ms\n");
}

}  // namespace

int doctor(std::string_view version) {
  // Most launchers do not share out the cores, and idle OpenMP threads would spoil the times.
  at::set_num_threads(1);
  InitOptions options;
  if (!variable("ISOGRAD_TIMEOUT")) {
    options.timeout = kDoctorTimeout;
  }
  const Group world = init(options);
  const auto print = [&](std::ostream& stream, const std::string& lines) {
    if (world.rank() == 0) {
      stream << lines << std::flush;
    }
  };

  Lines problems;
  print(std::cout, survey(world, version, problems) + '\n');
  for (const AllReduceCheck& check : kChecks) {
    print(std::cout, try_all_reduce(world, check, problems));
  }
  for (const std::string& problem : problems) {
    print(std::cerr, text("isograd: ", problem, '\n'));
  }
  // A launcher may kill rank 0 as soon as another rank fails.
  world.barrier();
  return problems.empty() ? 0 : 1;
}

}  // namespace isograd::cli
