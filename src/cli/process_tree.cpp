#include "cli/process_tree.h"

#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>
#include <string>

#include "base/descriptor.h"

namespace isograd::cli {
namespace {

/// The children of every process. Not all kernels have /proc/PID/task/TID/children.
std::map<pid_t, std::vector<pid_t>> children_by_parent() {
  std::map<pid_t, std::vector<pid_t>> children;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    const std::string name = entry.path().filename();
    if (name.find_first_not_of("0123456789") != std::string::npos) {
      continue;
    }
    // "PID (NAME) STATE PARENT …", where the name may hold any character.
    std::string stat;
    std::getline(std::ifstream(entry.path() / "stat"), stat, '\0');
    std::istringstream fields(stat.substr(stat.rfind(')') + 1));
    char state = 0;
    pid_t parent = 0;
    if (fields >> state >> parent) {
      children[parent].push_back(std::stoi(name));
    }
  }
  return children;
}

}  // namespace

ProcessTree::ProcessTree() {
  if (::prctl(PR_SET_CHILD_SUBREAPER, 1) != 0) {
    throw_system_error("adopt the job's orphans");
  }
  const std::vector<pid_t> earlier = members();
  outsiders_.insert(earlier.begin(), earlier.end());
}

ProcessTree::~ProcessTree() {
  send(SIGKILL);
}

std::vector<pid_t> ProcessTree::members() const {
  auto children = children_by_parent();
  std::vector<pid_t> found = children[::getpid()];
  std::erase_if(found, [&](pid_t pid) { return outsiders_.contains(pid); });
  for (std::size_t next = 0; next < found.size(); ++next) {
    const std::vector<pid_t>& more = children[found[next]];
    found.insert(found.end(), more.begin(), more.end());
  }
  return found;
}

std::vector<pid_t> ProcessTree::topmost(std::vector<pid_t> roots,
                                        const std::function<bool(pid_t)>& chosen) {
  auto children = children_by_parent();
  std::vector<pid_t> found;
  for (std::size_t next = 0; next < roots.size(); ++next) {
    if (const pid_t pid = roots[next]; chosen(pid)) {
      found.push_back(pid);
    } else {
      roots.insert(roots.end(), children[pid].begin(), children[pid].end());
    }
  }
  return found;
}

std::vector<pid_t> ProcessTree::topmost(const std::function<bool(pid_t)>& chosen) const {
  std::vector<pid_t> roots = children_by_parent()[::getpid()];
  std::erase_if(roots, [&](pid_t pid) { return outsiders_.contains(pid); });
  return topmost(std::move(roots), chosen);
}

void ProcessTree::send(int signal) const {
  for (const pid_t pid : members()) {
    ::kill(pid, signal);
  }
}

}  // namespace isograd::cli
