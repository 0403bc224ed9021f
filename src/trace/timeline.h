#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "base/deadline.h"
#include "base/descriptor.h"

namespace isograd::trace {

/// The summary at the end of a timeline, to which each rank adds itself as it ends.
struct Totals {
  /// When the timeline began, in microseconds since 1970.
  std::int64_t origin = 0;
  /// The rest is about the ranks that have ended.
  int ranks = 0;
  double seconds = 0;
  double waited = 0;
  std::int64_t steps = 0;
  std::int64_t bytes_sent = 0;
  /// The rank that waited for the smallest share of its time, and so held up the others.
  int slowest = 0;
  double slowest_share = 0;
};

/// One process's handle to a file in the Trace Event Format, which any number of them append to.
/// It is valid JSON between calls, so a job that is killed leaves a file that opens.
///
/// The totals are at its end. Two locks of `fcntl`, which die with their process and work on NFS,
/// say who is writing and who has the file open.
class Timeline {
 public:
  enum class Opening : std::uint8_t { AfreshIfUnused, Continued };

  /// Throws a `UsageError` if the file cannot be written, or is something else.
  Timeline(std::string path, Opening opening);

  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] std::int64_t origin() const { return origin_; }
  /// The file's size when this process last used it.
  [[nodiscard]] std::int64_t bytes() const { return bytes_; }

  /// `events` are JSON objects, each after a comma. Returns false, and writes nothing, if another
  /// process is writing. Throws an `Error` if the file takes no more, and leaves it valid.
  bool try_append(std::string_view events);
  /// The last call: appends, and has `amend` add this process to the totals. Returns those if no
  /// other process has the file open. Throws an `Error` if it cannot.
  std::optional<Totals> close(std::string_view events, const std::function<void(Totals&)>& amend);

 private:
  class Turn;

  [[nodiscard]] bool is_used_by_others() const;
  /// These need the write lock.
  Totals read_totals();
  void write(std::string_view events, const Totals& totals);

  const std::string path_;
  const Descriptor file_;
  std::int64_t origin_ = 0;
  std::int64_t bytes_ = 0;
};

}  // namespace isograd::trace
