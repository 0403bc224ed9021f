#include "job/placement.h"

#include <isograd/error.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <functional>

#include "base/network.h"
#include "base/settings.h"
#include "base/text.h"

namespace isograd {
namespace {

/// The largest job. Counts of ranks are sent in 16 bits.
constexpr int kMostRanks = 65535;

/// What a launcher says about this process.
struct Launch {
  std::string launcher;
  int rank = 0;
  int size = 1;
  bool one_host = false;
  /// Equal on all ranks of the job and different for other jobs. Empty if the launcher has none.
  std::string job;
  /// A host and a port for the store, if they can be derived from the launcher's variables.
  std::optional<TcpRendezvous> derived;
};

std::string required(const char* name, std::string_view reason) {
  auto value = variable(name);
  if (!value) {
    throw UsageError(text(name, " is not set, but ", reason, ". Set it on every rank."));
  }
  return *value;
}

bool equals(const char* name, int expected, int low) {
  const auto value = variable(name);
  return value && parse_integer(*value, name, low, kMostRanks) == expected;
}

/// Reads a launcher's pair of variables, of which either both or neither must be set.
std::optional<Launch> read_place(std::string launcher, const char* rank, const char* size) {
  if (!variable(rank) && !variable(size)) {
    return std::nullopt;
  }
  Launch launch{.launcher = std::move(launcher)};
  launch.size =
      static_cast<int>(parse_integer(required(size, text(rank, " is")), size, 1, kMostRanks));
  launch.rank =
      static_cast<int>(parse_integer(required(rank, text(size, " is")), rank, 0, launch.size - 1));
  return launch;
}

std::optional<Launch> from_torchrun() {
  auto launch = read_place("WORLD_SIZE", "RANK", "WORLD_SIZE");
  if (launch) {
    launch->one_host = equals("LOCAL_WORLD_SIZE", launch->size, 1);
  }
  return launch;
}

std::optional<Launch> from_open_mpi() {
  auto launch = read_place("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE");
  if (launch) {
    launch->one_host = equals("OMPI_COMM_WORLD_LOCAL_SIZE", launch->size, 1);
    launch->job = variable("PMIX_NAMESPACE").value_or("") +
                  variable("OMPI_MCA_orte_precondition_transports").value_or("");
  }
  return launch;
}

std::optional<Launch> from_mpich() {
  if (variable("PMI_ID") && variable("MPI_LOCALNRANKS") && !variable("PMI_RANK")) {
    throw UsageError(
        "PMI_RANK is not set, but PMI_ID is. Leave out mpirun's -pmi-port, which hides the job's "
        "size, or give init the communicator.");
  }
  // srun can set the PMI variables too, but Slurm's own variables say more.
  if (variable("SLURM_STEP_ID") && !variable("MPI_LOCALNRANKS")) {
    return std::nullopt;
  }
  auto launch = read_place("mpirun", "PMI_RANK", "PMI_SIZE");
  if (!launch) {
    return std::nullopt;
  }
  launch->one_host = equals("MPI_LOCALNRANKS", launch->size, 1);
  // MPICH names no job, but one process holds the other end of every local rank's PMI socket.
  if (const auto socket = variable("PMI_FD")) {
    ucred peer{};
    socklen_t length = sizeof peer;
    const auto fd = static_cast<int>(parse_integer(*socket, "PMI_FD", 0, 1 << 30));
    if (::getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 && peer.pid > 0) {
      launch->job = text("pmi-", peer.pid);
    }
  }
  return launch;
}

/// Whether Slurm's task is the job's batch script. If a step submitted the job, the script has that
/// step's variables, and only the title of the daemon that started it tells the two apart.
bool in_batch_script() {
  std::ifstream status(text("/proc/", variable("SLURM_TASK_PID").value_or("0"), "/status"));
  std::string word;
  while (status >> word && word != "PPid:") {
  }
  std::string title;
  if (status >> word) {
    std::getline(std::ifstream(text("/proc/", word, "/cmdline")), title, '\0');
  }
  return title.starts_with(text("slurmstepd: [", variable("SLURM_JOB_ID").value_or(""), ".batch"));
}

std::optional<Launch> from_srun() {
  // A batch script has SLURM_NTASKS and SLURM_PROCID too, but it is one process and no step.
  if (!variable("SLURM_STEP_NUM_TASKS") || in_batch_script()) {
    return std::nullopt;
  }
  auto launch = read_place("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS");
  if (!launch || launch->size == 1) {
    return launch;
  }
  const char* reason = "SLURM_STEP_NUM_TASKS is";
  const auto number = [&](const char* name) {
    return parse_integer(required(name, reason), name, 0, UINT32_MAX);
  };
  const std::int64_t job = number("SLURM_JOB_ID");
  const std::int64_t step = number("SLURM_STEP_ID");
  launch->one_host = equals("SLURM_STEP_NUM_NODES", 1, 1);
  launch->job = text("slurm-", job, "-", step);
  // Below the kernel's ephemeral ports, and different for neighbouring jobs and steps.
  const auto port = static_cast<std::uint16_t>(20000 + ((job * 61) + step) % 9000);
  launch->derived = TcpRendezvous{first_host(required("SLURM_STEP_NODELIST", reason)), port};
  // The list is sorted, so rank 0 of a heterogeneous or arbitrary layout can be on any of its
  // nodes.
  const auto node = variable("SLURMD_NODENAME");
  if (node && variable("SLURM_LOCALID")) {
    launch->derived->served_here = node == launch->derived->host && equals("SLURM_LOCALID", 0, 0);
  }
  return launch;
}

std::optional<Launch> detect_launcher() {
  // An inner launcher wins: torchrun and mpirun are often started by srun.
  for (const auto detect : {from_torchrun, from_open_mpi, from_mpich, from_srun}) {
    if (auto launch = detect()) {
      return launch;
    }
  }
  return std::nullopt;
}

std::uint16_t parse_port(std::string_view value, std::string_view source) {
  return static_cast<std::uint16_t>(parse_integer(value, source, 1, UINT16_MAX));
}

/// A path for `job` in a folder that no other user can write to.
std::string private_file(const std::string& job) {
  const std::string folder = text("/tmp/isograd-", ::geteuid());
  ::mkdir(folder.c_str(), S_IRWXU);
  struct stat status{};
  if (::lstat(folder.c_str(), &status) != 0 || !S_ISDIR(status.st_mode) ||
      status.st_uid != ::geteuid() || (status.st_mode & (S_IRWXG | S_IRWXO)) != 0) {
    throw UsageError(text(folder,
                          " is not a private folder of this user. Remove it, or set "
                          "MASTER_ADDR and MASTER_PORT."));
  }
  return text(folder, "/", std::hex, std::hash<std::string>()(job));
}

decltype(Placement::rendezvous) rendezvous_of(const Launch& launch) {
  const auto host = variable("MASTER_ADDR");
  const auto port = variable("MASTER_PORT");
  if (!host && !port && launch.one_host && !launch.job.empty()) {
    return FileRendezvous{private_file(launch.job)};
  }
  const std::string reason = text(launch.launcher, " asks for ", launch.size,
                                  " ranks, which need an address and a port on rank 0's host");
  TcpRendezvous rendezvous = launch.derived.value_or(TcpRendezvous{});
  if (host || !launch.derived) {
    rendezvous.host = required("MASTER_ADDR", reason);
    rendezvous.served_here.reset();
  }
  if (port || !launch.derived) {
    rendezvous.port = parse_port(required("MASTER_PORT", reason), "MASTER_PORT");
  }
  rendezvous.served_by_launcher = variable("TORCHELASTIC_USE_AGENT_STORE") == "True";
  if (launch.one_host && !rendezvous.served_by_launcher) {
    rendezvous.host = kLoopback;
  }
  return rendezvous;
}

TcpRendezvous parse_tcp(const std::string& address) {
  const std::string rest = address.substr(std::string_view("tcp://").size());
  const std::size_t colon = rest.rfind(':');
  if (colon == std::string::npos || colon == 0) {
    throw UsageError(text("The address \"", address, "\" must have the form tcp://HOST:PORT."));
  }
  TcpRendezvous rendezvous{rest.substr(0, colon),
                           parse_port(rest.substr(colon + 1), text("The port of ", address))};
  if (rendezvous.host.starts_with('[') && rendezvous.host.ends_with(']')) {
    rendezvous.host = rendezvous.host.substr(1, rendezvous.host.size() - 2);
  }
  rendezvous.served_by_launcher = variable("TORCHELASTIC_USE_AGENT_STORE") == "True" &&
                                  variable("MASTER_PORT") == std::to_string(rendezvous.port);
  return rendezvous;
}

Launch explicit_place(std::optional<int> rank, std::optional<int> size) {
  if (!rank || !size) {
    throw UsageError("Give init both rank and world_size, or neither.");
  }
  parse_integer(std::to_string(*size), "world_size", 1, kMostRanks);
  parse_integer(std::to_string(*rank), "rank", 0, *size - 1);
  return {.launcher = "world_size", .rank = *rank, .size = *size};
}

}  // namespace

std::string first_host(std::string_view node_list) {
  std::string host;
  for (std::size_t at = 0; at < node_list.size() && node_list[at] != ','; ++at) {
    if (node_list[at] != '[') {
      host += node_list[at];
      continue;
    }
    const std::size_t digits_end = node_list.find_first_not_of("0123456789", at + 1);
    const std::size_t close = node_list.find(']', at);
    if (close == std::string_view::npos || digits_end == at + 1) {
      host.clear();
      break;
    }
    host += node_list.substr(at + 1, digits_end - at - 1);
    at = close;
  }
  if (host.empty()) {
    throw UsageError(text("SLURM_STEP_NODELIST is \"", node_list, "\", which is no node list."));
  }
  return host;
}

Placement find_placement(const std::string& address, std::optional<int> rank,
                         std::optional<int> size) {
  Placement placement;
  if (address.starts_with("tcp://")) {
    placement.rendezvous = parse_tcp(address);
  } else if (address.starts_with("file://") && !address.ends_with('/')) {
    const std::string path = address.substr(std::string_view("file://").size());
    placement.rendezvous = FileRendezvous{std::filesystem::absolute(path).string()};
  } else if (!address.empty() && address != "env://") {
    throw UsageError(
        text("The address \"", address, "\" must be env://, tcp://HOST:PORT or file:///PATH."));
  }

  const auto launch = rank || size ? explicit_place(rank, size) : detect_launcher();
  if (!launch) {
    if (!address.empty()) {
      throw UsageError(text("RANK and WORLD_SIZE are not set, but the address ", address,
                            " needs them. Set them, or give init rank and world_size."));
    }
    for (const char* name : {"MASTER_ADDR", "MASTER_PORT", "LOCAL_RANK", "LOCAL_WORLD_SIZE"}) {
      if (variable(name)) {
        throw UsageError(text("RANK and WORLD_SIZE are not set, but ", name,
                              " is. Set them on every rank, or unset ", name, " to run alone."));
      }
    }
    return {};
  }
  if (launch->size == 1) {
    return {};
  }
  placement.rank = launch->rank;
  placement.size = launch->size;
  if (std::holds_alternative<std::monostate>(placement.rendezvous)) {
    placement.rendezvous = rendezvous_of(*launch);
  }
  return placement;
}

}  // namespace isograd
