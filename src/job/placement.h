#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

namespace isograd {

struct TcpRendezvous {
  std::string host;
  std::uint16_t port = 0;
  /// Whether the launcher serves the store. Otherwise rank 0 does.
  bool served_by_launcher = false;
  /// Whether this process serves the store. Set only if rank 0 may be on another host than `host`,
  /// and so cannot be assumed to.
  std::optional<bool> served_here;
};

struct FileRendezvous {
  std::string path;
};

/// A process's rank, the job's size, and where the ranks meet. A job of one rank needs no
/// rendezvous.
struct Placement {
  int rank = 0;
  int size = 1;
  std::variant<std::monostate, TcpRendezvous, FileRendezvous> rendezvous;
};

/// Fills in from the launcher's variables what the arguments, those of `InitOptions`, leave open.
/// Throws a `UsageError` that names a malformed or missing variable.
Placement find_placement(const std::string& address, std::optional<int> rank,
                         std::optional<int> size);

/// As `find_placement`, for a job that others may join. Even a job of one rank keeps an address
/// that it was given, and one on a single host is not confined to loopback. With MASTER_ADDR and
/// MASTER_PORT but no rank, the size is 0: the process can only join.
Placement find_open_placement(const std::string& address, std::optional<int> rank,
                              std::optional<int> size);

/// A path for `name` in a folder that no other user can read or write to.
std::string private_file(const std::string& name);

/// This process's number on its host, if the launcher gives one and has made it `rank` of `size`.
std::optional<int> local_rank_from_launcher(int rank, int size);

/// The changes to the environment that give it those of torchrun's variables in `wanted` which it
/// lacks, in place of earlier such ones. A variable without a value is to be removed.
///
/// They come with ISOGRAD_EXPORTED, which lists them. As long as none has changed, `find_placement`
/// does not see them, in this process or in its children.
std::map<std::string, std::optional<std::string>> changes_to_export(
    const std::map<std::string, std::string>& wanted);

/// The first host of a Slurm node list such as "gpu[007-012,020]-ib,login".
std::string first_host(std::string_view node_list);

}  // namespace isograd
