#pragma once

#include <sys/types.h>

#include <map>
#include <string>

#include "base/descriptor.h"
#include "cli/program.h"

namespace isograd::cli {

using Environment = std::map<std::string, std::string>;

Environment current_environment();

/// Both ends close on `exec`.
struct Pipe {
  Descriptor read;
  Descriptor write;
};

Pipe make_pipe();

/// The descriptors that become a child's standard streams.
struct StandardStreams {
  int in;
  int out;
  int err;
};

/// Starts `program` as a child that is killed when the calling thread ends, however it ends. The
/// child stays in this process group, so it can read the terminal and gets Ctrl-C and Ctrl-Z from
/// it. Safe beside other threads. Throws a `ProgramError` if the kernel refuses the program.
pid_t spawn(const Program& program, const Environment& environment, const StandardStreams& streams);

}  // namespace isograd::cli
