#include "trace/timeline.h"

#include <fcntl.h>
#include <isograd/error.h>
#include <sys/stat.h>
#include <unistd.h>
#include <nlohmann/json.hpp>

#include <cerrno>
#include <system_error>
#include <thread>
#include <tuple>

#include "base/text.h"

namespace isograd::trace {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Totals, origin, ranks, seconds, waited, steps, bytes_sent,
                                   slowest, slowest_share)

namespace {

constexpr std::string_view kHead = R"({"traceEvents":[{"ph":"M","name":"isograd","pid":0})";
constexpr std::string_view kTailStart = "\n],\"otherData\":";
/// The totals are padded to a fixed length, so that a writer knows where the events end.
constexpr std::int64_t kTailBytes = 320;

/// The bytes of the file that stand for the two locks.
constexpr off_t kWriting = 0;
constexpr off_t kUsing = 1;
/// A frozen rank may hold the lock, and must not stop the others.
constexpr Milliseconds kLongestTurn{10000};

[[noreturn]] void refuse(const std::string& path, const std::string& reason) {
  throw UsageError(text("The trace cannot go to ", path, ": ", reason, "."));
}

struct flock lock_on(off_t byte, short type) {
  return {.l_type = type, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
}

/// Returns false if another process holds a conflicting lock.
bool set_lock(int file, off_t byte, short type) {
  struct flock lock = lock_on(byte, type);
  if (::fcntl(file, F_SETLK, &lock) == 0) {
    return true;
  }
  if (errno != EAGAIN && errno != EACCES && errno != EINTR) {
    throw_system_error("lock the trace");
  }
  return false;
}

/// Shorter at the end of the file.
std::string read_at(int file, std::int64_t offset, std::size_t bytes) {
  std::string data(bytes, '\0');
  data.resize(std::max<ssize_t>(::pread(file, data.data(), bytes, offset), 0));
  return data;
}

bool write_at(int file, std::int64_t offset, std::string_view data) {
  while (!data.empty()) {
    const ssize_t written = ::pwrite(file, data.data(), data.size(), offset);
    if (written < 0 && errno != EINTR) {
      return false;
    }
    offset += std::max<ssize_t>(written, 0);
    data.remove_prefix(std::max<ssize_t>(written, 0));
  }
  return true;
}

std::string tail_of(const Totals& totals) {
  std::string tail = text(kTailStart, nlohmann::json(totals).dump());
  tail.resize(kTailBytes - 2, ' ');
  return tail + "}\n";
}

Descriptor open_own(const std::string& path) {
  Descriptor file(::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NONBLOCK, 0666));
  struct stat status{};
  if (!file || ::fstat(file.get(), &status) != 0) {
    refuse(path, std::generic_category().message(errno));
  }
  if (!S_ISREG(status.st_mode)) {
    refuse(path, "it is not a regular file");
  }
  // Another rank may be writing the head.
  if (!kHead.starts_with(read_at(file.get(), 0, kHead.size()))) {
    refuse(path, "that file is not a trace of isograd's. Name another, or remove it");
  }
  return file;
}

}  // namespace

/// Holds the file's write lock, if it could be taken in time.
class Timeline::Turn {
 public:
  Turn(int file, Milliseconds patience) : file_(file) {
    const Deadline deadline(patience);
    for (is_held_ = set_lock(file, kWriting, F_WRLCK); !is_held_ && !deadline.passed();
         is_held_ = set_lock(file, kWriting, F_WRLCK)) {
      std::this_thread::sleep_for(Milliseconds(1));
    }
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() {
    struct flock lock = lock_on(kWriting, F_UNLCK);
    ::fcntl(file_, F_SETLK, &lock);
  }

  [[nodiscard]] bool is_held() const { return is_held_; }
  void require() const {
    if (!is_held_) {
      throw Error("Another process keeps the trace locked.");
    }
  }

 private:
  int file_;
  bool is_held_ = false;
};

Timeline::Timeline(std::string path, Opening opening)
    : path_(std::move(path)), file_(open_own(path_)) {
  const Turn turn(file_.get(), kLongestTurn);
  turn.require();
  if (read_at(file_.get(), 0, 1).empty() ||
      (opening == Opening::AfreshIfUnused && !is_used_by_others())) {
    const auto now = std::chrono::system_clock::now().time_since_epoch();
    const Totals totals{.origin = std::chrono::floor<std::chrono::microseconds>(now).count()};
    if (::ftruncate(file_.get(), 0) != 0 ||
        !write_at(file_.get(), 0, text(kHead, tail_of(totals)))) {
      refuse(path_, std::generic_category().message(errno));
    }
  }
  origin_ = read_totals().origin;
  set_lock(file_.get(), kUsing, F_RDLCK);
}

bool Timeline::is_used_by_others() const {
  struct flock lock = lock_on(kUsing, F_WRLCK);
  return ::fcntl(file_.get(), F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

Totals Timeline::read_totals() {
  bytes_ = ::lseek(file_.get(), 0, SEEK_END);
  const std::string tail = read_at(file_.get(), bytes_ - kTailBytes, kTailBytes - 2);
  try {
    if (tail.starts_with(kTailStart)) {
      return nlohmann::json::parse(tail.substr(kTailStart.size())).get<Totals>();
    }
  } catch (const nlohmann::json::exception&) {  // NOLINT(bugprone-empty-catch): said below.
  }
  throw Error("Something has damaged the end of the trace.");
}

void Timeline::write(std::string_view events, const Totals& totals) {
  const std::int64_t end = bytes_ - kTailBytes;
  if (!write_at(file_.get(), end, text(events, tail_of(totals)))) {
    const int cause = errno;
    std::ignore = ::ftruncate(file_.get(), bytes_);
    write_at(file_.get(), end, tail_of(totals));
    errno = cause;
    throw_system_error("write the trace");
  }
  bytes_ += std::ssize(events);
}

bool Timeline::try_append(std::string_view events) {
  const Turn turn(file_.get(), Milliseconds::zero());
  if (turn.is_held()) {
    write(events, read_totals());
  }
  return turn.is_held();
}

std::optional<Totals> Timeline::close(std::string_view events,
                                      const std::function<void(Totals&)>& amend) {
  const Turn turn(file_.get(), kLongestTurn);
  // Under the write lock, so that exactly one process finds that it is the last.
  set_lock(file_.get(), kUsing, F_UNLCK);
  turn.require();
  Totals totals = read_totals();
  amend(totals);
  write(events, totals);
  return is_used_by_others() ? std::nullopt : std::optional(totals);
}

}  // namespace isograd::trace
