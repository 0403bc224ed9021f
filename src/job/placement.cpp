#include "job/placement.h"

#include <isograd/error.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <functional>
#include <set>
#include <sstream>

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
  /// The variable that has the process's number on its host.
  const char* local_rank = nullptr;
  /// Equal on all ranks of the job and different for other jobs. Empty if the launcher has none.
  std::string job;
  /// A host and a port for the store, if they can be derived from the launcher's variables.
  std::optional<TcpRendezvous> derived;
};

constexpr const char* kExported = "ISOGRAD_EXPORTED";

/// The variables that `changes_to_export` has set. None if one of them has been changed since, as
/// by a launcher that this process has started.
std::set<std::string> exported_names() {
  std::set<std::string> names;
  std::istringstream list(variable(kExported).value_or(""));
  for (std::string name, value; std::getline(list >> std::ws, name, '=') >> value;) {
    if (variable(name.c_str()) != value) {
      return {};
    }
    names.insert(name);
  }
  return names;
}

/// A variable that the launcher or the user has set.
std::optional<std::string> given(const char* name) {
  return exported_names().contains(name) ? std::nullopt : variable(name);
}

std::string required(const char* name, std::string_view reason) {
  auto value = given(name);
  if (!value) {
    throw UsageError(text(name, " is not set, but ", reason, ". Set it on every rank."));
  }
  return *value;
}

bool equals(const char* name, int expected, int low) {
  const auto value = given(name);
  return value && parse_integer(*value, name, low, kMostRanks) == expected;
}

/// Reads a launcher's pair of variables, of which either both or neither must be set.
std::optional<Launch> read_place(std::string launcher, const char* rank, const char* size,
                                 const char* local_rank) {
  if (!given(rank) && !given(size)) {
    return std::nullopt;
  }
  Launch launch{.launcher = std::move(launcher), .local_rank = local_rank};
  launch.size =
      static_cast<int>(parse_integer(required(size, text(rank, " is")), size, 1, kMostRanks));
  launch.rank =
      static_cast<int>(parse_integer(required(rank, text(size, " is")), rank, 0, launch.size - 1));
  return launch;
}

std::optional<Launch> from_torchrun() {
  auto launch = read_place("WORLD_SIZE", "RANK", "WORLD_SIZE", "LOCAL_RANK");
  if (launch) {
    launch->one_host = equals("LOCAL_WORLD_SIZE", launch->size, 1);
  }
  return launch;
}

std::optional<Launch> from_open_mpi() {
  auto launch = read_place("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                           "OMPI_COMM_WORLD_LOCAL_RANK");
  if (launch) {
    launch->one_host = equals("OMPI_COMM_WORLD_LOCAL_SIZE", launch->size, 1);
    launch->job = given("PMIX_NAMESPACE").value_or("") +
                  given("OMPI_MCA_orte_precondition_transports").value_or("");
  }
  return launch;
}

std::optional<Launch> from_mpich() {
  if (given("PMI_ID") && given("MPI_LOCALNRANKS") && !given("PMI_RANK")) {
    throw UsageError(
        "PMI_RANK is not set, but PMI_ID is. Leave out mpirun's -pmi-port, which hides the job's "
        "size, or give init the communicator.");
  }
  // srun and Flux can set the PMI variables too, but their own variables say more.
  if ((given("SLURM_STEP_ID") || given("FLUX_TASK_RANK")) && !given("MPI_LOCALNRANKS")) {
    return std::nullopt;
  }
  auto launch = read_place("mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID");
  if (!launch) {
    return std::nullopt;
  }
  launch->one_host = equals("MPI_LOCALNRANKS", launch->size, 1);
  // MPICH names no job, but one process holds the other end of every local rank's PMI socket.
  if (const auto socket = given("PMI_FD")) {
    ucred peer{};
    socklen_t length = sizeof peer;
    const auto fd = static_cast<int>(parse_integer(*socket, "PMI_FD", 0, 1 << 30));
    if (::getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 && peer.pid > 0) {
      launch->job = text("pmi-", peer.pid);
    }
  }
  return launch;
}

std::optional<Launch> from_mvapich() {
  return read_place("mpirun_rsh", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE",
                    "MV2_COMM_WORLD_LOCAL_RANK");
}

std::optional<Launch> from_flux() {
  auto launch = read_place("flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID");
  if (launch) {
    launch->one_host = equals("FLUX_JOB_NNODES", 1, 1);
    // A job's id is unique only within one instance of Flux.
    launch->job = given("FLUX_JOB_ID").value_or("") + given("FLUX_URI").value_or("");
  }
  return launch;
}

/// Whether Slurm's task is the job's batch script. If a step submitted the job, the script has that
/// step's variables, and only the title of the daemon that started it tells the two apart.
bool in_batch_script() {
  std::ifstream status(text("/proc/", given("SLURM_TASK_PID").value_or("0"), "/status"));
  std::string word;
  while (status >> word && word != "PPid:") {
  }
  std::string title;
  if (status >> word) {
    std::getline(std::ifstream(text("/proc/", word, "/cmdline")), title, '\0');
  }
  return title.starts_with(text("slurmstepd: [", given("SLURM_JOB_ID").value_or(""), ".batch"));
}

std::optional<Launch> from_srun() {
  // A batch script has SLURM_NTASKS and SLURM_PROCID too, but it is one process and no step.
  if (!given("SLURM_STEP_NUM_TASKS") || in_batch_script()) {
    return std::nullopt;
  }
  auto launch = read_place("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID");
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
  // Each task in a container of Apptainer may have its own /tmp, where the file of a job would lie.
  if (!given("APPTAINER_CONTAINER") && !given("SINGULARITY_CONTAINER")) {
    launch->job = text("slurm-", job, "-", step);
  }
  // Below the kernel's ephemeral ports, and different for neighbouring jobs and steps.
  const auto port = static_cast<std::uint16_t>(20000 + ((job * 61) + step) % 9000);
  launch->derived = TcpRendezvous{first_host(required("SLURM_STEP_NODELIST", reason)), port};
  // The list is sorted, so rank 0 of a heterogeneous or arbitrary layout can be on any of its
  // nodes.
  const auto node = given("SLURMD_NODENAME");
  if (node && given("SLURM_LOCALID")) {
    launch->derived->served_here = node == launch->derived->host && equals("SLURM_LOCALID", 0, 0);
  }
  return launch;
}

std::optional<Launch> detect_launcher() {
  // An inner launcher wins: torchrun and mpirun are often started by srun.
  for (const auto detect :
       {from_torchrun, from_open_mpi, from_mpich, from_mvapich, from_flux, from_srun}) {
    if (auto launch = detect()) {
      return launch;
    }
  }
  return std::nullopt;
}

/// PMIx and PALS give a process its rank, but not the job's size. Each would otherwise run alone.
void refuse_unknown_launcher(const std::optional<Launch>& known) {
  // Such a launcher may have been started by srun, and then its ranks inherit Slurm's variables.
  if (known && (known->launcher != "srun" || known->size > 1)) {
    return;
  }
  for (const char* name : {"PMIX_RANK", "PALS_RANKID"}) {
    const std::optional<std::string> rank = given(name);
    const std::string problem =
        text(name, " is ", rank.value_or(""), ", but that launcher does not give the job's size. ");
    const std::string remedy =
        text("Set RANK=$", name, ", WORLD_SIZE, MASTER_ADDR and MASTER_PORT on every rank");
    if (rank && rank != "0") {
      throw UsageError(problem + remedy + ", or RANK=0 and WORLD_SIZE=1 to run each one alone.");
    }
    if (rank && !known) {
      warn(problem + "This process runs alone. " + remedy + " if there are several.");
    }
  }
}

std::uint16_t parse_port(std::string_view value, std::string_view source) {
  return static_cast<std::uint16_t>(parse_integer(value, source, 1, UINT16_MAX));
}

/// An IPv6 address is often written in brackets.
std::string without_brackets(const std::string& host) {
  return host.starts_with('[') && host.ends_with(']') ? host.substr(1, host.size() - 2) : host;
}

decltype(Placement::rendezvous) rendezvous_of(const Launch& launch) {
  const auto host = given("MASTER_ADDR");
  const auto port = given("MASTER_PORT");
  if (!host && !port && launch.one_host && !launch.job.empty()) {
    return FileRendezvous{private_file(launch.job)};
  }
  const std::string reason = text(launch.launcher, " asks for ", launch.size,
                                  " ranks, which need an address and a port on rank 0's host");
  TcpRendezvous rendezvous = launch.derived.value_or(TcpRendezvous{});
  if (host || !launch.derived) {
    rendezvous.host = without_brackets(required("MASTER_ADDR", reason));
    rendezvous.served_here.reset();
  }
  if (port || !launch.derived) {
    rendezvous.port = parse_port(required("MASTER_PORT", reason), "MASTER_PORT");
  }
  rendezvous.served_by_launcher = given("TORCHELASTIC_USE_AGENT_STORE") == "True";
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
  TcpRendezvous rendezvous{without_brackets(rest.substr(0, colon)),
                           parse_port(rest.substr(colon + 1), text("The port of ", address))};
  rendezvous.served_by_launcher = given("TORCHELASTIC_USE_AGENT_STORE") == "True" &&
                                  given("MASTER_PORT") == std::to_string(rendezvous.port);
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

decltype(Placement::rendezvous) parse_address(const std::string& address) {
  if (address.starts_with("tcp://")) {
    return parse_tcp(address);
  }
  if (address.starts_with("file://") && !address.ends_with('/')) {
    const std::string path = address.substr(std::string_view("file://").size());
    return FileRendezvous{std::filesystem::absolute(path).string()};
  }
  if (!address.empty() && address != "env://") {
    throw UsageError(
        text("The address \"", address, "\" must be env://, tcp://HOST:PORT or file:///PATH."));
  }
  return {};
}

}  // namespace

std::string private_file(const std::string& name) {
  const std::string folder = text("/tmp/isograd-", ::geteuid());
  ::mkdir(folder.c_str(), S_IRWXU);
  struct stat status{};
  if (::lstat(folder.c_str(), &status) != 0 || !S_ISDIR(status.st_mode) ||
      status.st_uid != ::geteuid() || (status.st_mode & (S_IRWXG | S_IRWXO)) != 0) {
    throw UsageError(text(folder,
                          " is not a private folder of this user. Remove it, or set "
                          "MASTER_ADDR and MASTER_PORT."));
  }
  return text(folder, "/", std::hex, std::hash<std::string>()(name));
}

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

std::optional<int> local_rank_from_launcher(int rank, int size) {
  std::optional<Launch> launch;
  try {
    launch = detect_launcher();
  } catch (const UsageError&) {  // NOLINT(bugprone-empty-catch): the job has started without it.
  }
  const auto value = launch && launch->rank == rank && launch->size == size
                         ? given(launch->local_rank)
                         : std::nullopt;
  // Frameworks write -1 for "none".
  if (!value || value == "-1") {
    return std::nullopt;
  }
  return static_cast<int>(parse_integer(*value, launch->local_rank, 0, kMostRanks));
}

std::map<std::string, std::optional<std::string>> changes_to_export(
    const std::map<std::string, std::string>& wanted) {
  std::map<std::string, std::optional<std::string>> changes;
  for (const std::string& name : exported_names()) {
    changes[name] = std::nullopt;
  }
  std::string list;
  for (const auto& [name, value] : wanted) {
    if (!given(name.c_str())) {
      changes[name] = value;
      list += text(name, "=", value, " ");
    }
  }
  changes[kExported] = list.empty() ? std::nullopt : std::optional(list);
  return changes;
}

Placement find_placement(const std::string& address, std::optional<int> rank,
                         std::optional<int> size) {
  Placement placement{.rendezvous = parse_address(address)};
  const auto launch = rank || size ? explicit_place(rank, size) : detect_launcher();
  refuse_unknown_launcher(launch);
  if (!launch) {
    if (!address.empty()) {
      throw UsageError(text("RANK and WORLD_SIZE are not set, but the address ", address,
                            " needs them. Set them, or give init rank and world_size."));
    }
    for (const char* name : {"MASTER_ADDR", "MASTER_PORT", "LOCAL_RANK", "LOCAL_WORLD_SIZE"}) {
      if (given(name)) {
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

Placement find_open_placement(const std::string& address, std::optional<int> rank,
                              std::optional<int> size) {
  Placement placement{.size = 0, .rendezvous = parse_address(address)};
  std::optional<Launch> launch = rank || size ? explicit_place(rank, size) : detect_launcher();
  refuse_unknown_launcher(launch);
  if (launch) {
    placement.rank = launch->rank;
    placement.size = launch->size;
  }
  if (!std::holds_alternative<std::monostate>(placement.rendezvous)) {
    return placement;
  }
  if (!given("MASTER_ADDR") || !given("MASTER_PORT") || size == 1) {
    return find_placement(address, rank, size);
  }
  launch = launch.value_or(Launch{});
  launch->one_host = false;
  placement.rendezvous = rendezvous_of(*launch);
  return placement;
}

}  // namespace isograd
