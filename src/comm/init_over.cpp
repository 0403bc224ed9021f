#include <c10/util/FunctionRef.h>
#include <isograd/detail/init_over.h>
#include <isograd/error.h>

#include <algorithm>
#include <array>
#include <exception>
#include <string>
#include <vector>

#include "base/network.h"
#include "base/text.h"
#include "comm/init.h"
#include "job/rendezvous.h"
#include "job/store.h"

namespace isograd::detail {
namespace {

/// What a rank contributes to `all_gather_result`: its result or its error, in a fixed size.
struct RankResult {
  bool failed = false;
  std::array<char, 511> message{};
};

/// Collective. Returns each rank's result of `action`. If it throws on one rank, all ranks throw.
std::vector<std::string> all_gather_result(const AllGather& all_gather, int size,
                                           c10::function_ref<std::string()> action) {
  std::string message;
  std::exception_ptr failure;
  try {
    message = action();
  } catch (const std::exception& error) {
    message = text(host_name(), " could not start: ", error.what());
    failure = std::current_exception();
  }
  RankResult own{.failed = failure != nullptr};
  message.copy(own.message.data(), own.message.size() - 1);
  std::vector<RankResult> gathered(size);
  all_gather(&own, gathered.data(), sizeof own);
  if (failure) {
    std::rethrow_exception(failure);
  }
  std::vector<std::string> results;
  for (const RankResult& result : gathered) {
    if (result.failed) {
      throw PeerError(text("Rank ", results.size(), " on ", result.message.data()));
    }
    results.emplace_back(result.message.data());
  }
  return results;
}

void check_options(const InitOptions& options) {
  if (options.rank || options.world_size) {
    throw UsageError("The communicator gives the rank and the size. Leave both out of init.");
  }
  if (!options.address.empty() && !options.address.starts_with("tcp://")) {
    throw UsageError(
        text("With a communicator the address must be empty or tcp://HOST:PORT, not \"",
             options.address, "\"."));
  }
}

/// The narrowest address of this host that all of `hosts`, which are identities, can reach.
std::string address_for(const std::vector<std::string>& hosts) {
  if (std::ranges::count(hosts, host_identity()) == std::ssize(hosts)) {
    return kLoopback;
  }
  std::string address = public_address();
  if (is_loopback(address)) {
    throw UsageError(text("The job spans several hosts, but ", host_name(),
                          ", the host of rank 0, has only a loopback address."));
  }
  return address;
}

}  // namespace

Group init_over(const AllGather& all_gather, int rank, int size, const InitOptions& options) {
  Milliseconds timeout{};
  const std::vector<std::string> hosts = all_gather_result(all_gather, size, [&] {
    check_options(options);
    timeout = settings_of(options).timeout;
    return host_identity();
  });
  if (size == 1) {
    return init_at({}, options);
  }

  // Rank 0 serves the store before it tells the address, so a free port stays its own, and the
  // others hear of it if it cannot listen.
  StorePtr store;
  const std::vector<std::string> addresses =
      all_gather_result(all_gather, size, [&]() -> std::string {
        if (rank != 0) {
          return "";
        }
        if (!options.address.empty()) {
          store =
              rendezvous_point(find_placement(options.address, rank, size)).open(Deadline(timeout));
          return options.address;
        }
        const std::string host = address_for(hosts);
        const ServedStore served = serve_store(host, 0, timeout);
        store = served.store;
        return text("tcp://", host, ":", served.port);
      });
  Placement placement = find_placement(addresses.front(), rank, size);
  std::get<TcpRendezvous>(placement.rendezvous).served_here = false;
  return init_at(placement, options);
}

}  // namespace isograd::detail
