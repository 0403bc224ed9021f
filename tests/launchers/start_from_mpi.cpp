// Starts jobs from MPI communicators. Each rank prints one line for each argument:
//
//   world, self, halves   starts from that communicator. The halves are the odd and the even ranks,
//                         each in reverse order
//   ADDRESS               starts from the world at that address
//   null, inter, ranked   passes a bad communicator, or a rank on rank 1
//   braces                calls `init({})`, which must still ask the launcher
//   hasty                 passes a bad time-out on rank 0

#include <ATen/ops/full.h>
#include <isograd/mpi.h>
#include <netdb.h>
#include <sys/socket.h>

#include <array>
#include <iostream>
#include <map>
#include <set>
#include <span>
#include <sstream>
#include <string>
#include <vector>

namespace {

/// This process's listening TCP sockets, as addresses by descriptor.
std::map<int, std::string> listeners() {
  std::map<int, std::string> found;
  for (int fd = 0; fd < 1024; ++fd) {
    int accepts = 0;
    socklen_t length = sizeof accepts;
    sockaddr_storage storage{};
    socklen_t size = sizeof storage;
    auto* address = reinterpret_cast<sockaddr*>(&storage);
    std::array<char, NI_MAXHOST> host{};
    if (::getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &accepts, &length) == 0 && accepts != 0 &&
        ::getsockname(fd, address, &size) == 0 && storage.ss_family != AF_UNIX &&
        ::getnameinfo(address, size, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST) == 0) {
      found[fd] = host.data();
    }
  }
  return found;
}

std::map<int, std::string> older_listeners;
std::set<std::string> new_addresses;

void note_listeners() {
  for (const auto& [fd, address] : listeners()) {
    if (!older_listeners.contains(fd)) {
      new_addresses.insert(address);
    }
  }
}

MPI_Comm communicator_for(const std::string& mode, int rank) {
  if (mode == "halves" || mode == "inter" || mode == "merged") {
    MPI_Comm half = MPI_COMM_NULL;
    MPI_Comm_split(MPI_COMM_WORLD, rank % 2, mode == "halves" ? -rank : rank, &half);
    if (mode != "halves") {
      MPI_Intercomm_create(half, 0, MPI_COMM_WORLD, 1 - rank % 2, 0, &half);
    }
    if (mode == "merged") {
      MPI_Intercomm_merge(half, rank % 2, &half);
    }
    return half;
  }
  if (mode == "null") {
    return MPI_COMM_NULL;
  }
  return mode == "self" ? MPI_COMM_SELF : MPI_COMM_WORLD;
}

isograd::InitOptions options_for(const std::string& mode, int rank) {
  isograd::InitOptions options;
  if (mode.find("://") != std::string::npos) {
    options.address = mode;
  } else if (mode == "ranked" && rank == 1) {
    options.rank = rank;
  } else if (mode == "hasty" && rank == 0) {
    options.timeout = std::chrono::milliseconds(0);
  }
  return options;
}

/// The groups stay in `groups`, so that later jobs start beside them.
std::string attempt(const std::string& mode, int rank, std::vector<isograd::Group>& groups) try {
  MPI_Comm communicator = communicator_for(mode, rank);
  older_listeners = listeners();
  new_addresses.clear();
  const auto& group = groups.emplace_back(
      mode == "braces" ? isograd::init({}) : isograd::init(communicator, options_for(mode, rank)));
  const at::Tensor members = at::full({1}, 1 << rank, at::kLong);
  group.all_reduce(members);
  note_listeners();

  std::ostringstream line;
  line << group.rank() << "/" << group.size() << " sum " << members.item<int>() << " by "
       << group.transport() << " at";
  for (const std::string& address : new_addresses) {
    line << " " << address;
  }
  return line.str();
} catch (const isograd::UsageError& error) {
  return std::string("UsageError: ") + error.what();
} catch (const isograd::PeerError& error) {
  return std::string("PeerError: ") + error.what();
}

bool is_refused() try {
  isograd::init(MPI_COMM_WORLD);
  return false;
} catch (const isograd::UsageError&) {
  return true;
}

}  // namespace

/// MPI's profiling interface gives a look at the store, which is gone when `init` returns.
int MPI_Allgather(const void* sendbuf, int sendcount, MPI_Datatype sendtype, void* recvbuf,
                  int recvcount, MPI_Datatype recvtype, MPI_Comm comm) {
  note_listeners();
  return PMPI_Allgather(sendbuf, sendcount, sendtype, recvbuf, recvcount, recvtype, comm);
}

int main(int argc, char** argv) {
  const bool refused_before = is_refused();
  MPI_Init(&argc, &argv);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  std::vector<isograd::Group> groups;
  for (const std::string mode : std::span(argv + 1, argv + argc)) {
    // On torch 2.9, another rank's Gloo may have printed half a line.
    std::cout << "\n" + mode + " " + std::to_string(rank) + ": " + attempt(mode, rank, groups) +
                     "\n"
              << std::flush;
  }
  MPI_Finalize();
  for (const isograd::Group& group : groups) {
    group.barrier();
  }
  return refused_before && is_refused() ? 0 : 1;
}
