// InitOptions, and the errors that end a job. Each has a job of its own.

#include <chrono>
#include <concepts>
#include <optional>
#include <string>

#include "checks.h"

namespace release {

static_assert(std::derived_from<isograd::Error, std::runtime_error>);
static_assert(std::derived_from<isograd::UsageError, isograd::Error>);
static_assert(std::derived_from<isograd::MismatchError, isograd::Error>);
static_assert(std::derived_from<isograd::PeerError, isograd::Error>);
static_assert(std::derived_from<isograd::TimeoutError, isograd::Error>);
static_assert(std::derived_from<isograd::StepAbortedError, isograd::Error>);
static_assert(std::derived_from<isograd::rpc::RemoteError, isograd::Error>);

void check_jobs(const isograd::Group& world, const std::filesystem::path& folder) {
  const int reversed = kRanks - 1 - world.rank();
  const auto start = [&](const std::string& name) {
    return isograd::init(isograd::InitOptions{.address = "file://" + (folder / name).string(),
                                              .rank = reversed,
                                              .world_size = kRanks,
                                              .timeout = std::chrono::minutes(2),
                                              .exact = true});
  };

  const isograd::Group differing = start("mismatch");
  expect(differing.rank() == reversed);
  expect_throws<isograd::UsageError>([&] { differing.broadcast(at::ones({1}), kRanks); });
  differing.barrier();
  world.barrier();
  expect_throws<isograd::MismatchError>([&] { differing.all_reduce(at::ones({reversed + 1})); });

  std::optional<isograd::Group> deserted = start("peer");
  world.barrier();
  if (reversed == 2) {
    deserted.reset();
  } else {
    expect_throws<isograd::PeerError>([&] { deserted->barrier(); });
  }
  world.barrier();

  expect_throws<isograd::TimeoutError>([&] {
    isograd::init({.address = "file://" + (folder / std::to_string(reversed)).string(),
                   .rank = 0,
                   .world_size = 2,
                   .timeout = std::chrono::milliseconds(100)});
  });
}

}  // namespace release
