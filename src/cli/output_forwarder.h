#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/deadline.h"
#include "base/descriptor.h"
#include "cli/labels.h"
#include "cli/output_queue.h"

namespace isograd::cli {

/// Where a rank writes. If the launcher's stdout and stderr are one file, `out` serves for both,
/// which keeps the rank's lines in order, and `err` is empty.
struct RankOutput {
  Descriptor out;
  Descriptor err;
};

/// Carries the ranks' output to this process's stdout and stderr, in labelled lines.
///
/// For a stream that is a terminal, ranks get terminals too, and an unfinished line such as a
/// prompt or a progress bar is shown after a moment. Otherwise they get pipes, and a line waits
/// for its end.
class OutputForwarder {
 public:
  OutputForwarder();

  /// Makes the pipes or terminals that `rank` will write to.
  RankOutput connect(int rank);

  /// Waits until there is output to move, `wake` is readable or `limit` has passed, and moves what
  /// it can. While too much is unwritten it stops reading, so the ranks' writes block.
  void pump(int wake, Milliseconds limit);
  /// Takes the rest of the ranks' output, once they have ended.
  void disconnect();
  /// Prints a line of the launcher's own.
  void announce(std::string_view message);
  /// Gives the ranks' terminals the size of the launcher's, less the width of the label.
  void resize() const;

  [[nodiscard]] bool all_written() const { return queue_.bytes() == 0; }

 private:
  struct Destination {
    int stream;
    bool is_terminal;
    Labeller labeller;
  };

  struct RankStream {
    Descriptor input;
    std::size_t destination;
    std::string label;
    /// The unfinished line, and when to show it even if it is still unfinished.
    std::string held;
    std::optional<Deadline> show_at;
  };

  Descriptor add_source(std::size_t destination, const std::string& label);
  void resize(const RankStream& source) const;
  /// Returns whether there may be more to read.
  bool read(RankStream& source);
  /// Queues the first `length` held bytes for writing.
  void release(RankStream& source, std::size_t length);

  /// stdout, then stderr if it is another file.
  std::vector<Destination> destinations_;
  std::vector<RankStream> sources_;
  OutputQueue queue_;
};

}  // namespace isograd::cli
