#pragma once

#include <c10/util/intrusive_ptr.h>

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "comm/transport.h"

namespace c10d {
class Backend;
}  // namespace c10d

namespace isograd {

/// One of LibTorch's Gloo groups over a channel's ranks.
class GlooGroup {
 public:
  /// Collective.
  explicit GlooGroup(Team team);
  GlooGroup(const GlooGroup&) = delete;
  GlooGroup& operator=(const GlooGroup&) = delete;
  ~GlooGroup();

  [[nodiscard]] const Team& team() const { return team_; }
  [[nodiscard]] c10d::Backend& backend() const { return *backend_; }
  /// Longer than the team's, whose errors say more.
  [[nodiscard]] Milliseconds gloo_timeout() const;

  /// Turns one of Gloo's errors into the job's failure. It names the first of `peers`, the ranks of
  /// the job that the call involves, that has gone.
  [[noreturn]] void fail(const std::string& call, std::span<const int> peers,
                         const std::exception& error) const;

 private:
  Team team_;
  c10::intrusive_ptr<c10d::Backend> backend_;
};

/// Watches the peers of one call, because Gloo misses the end of a rank whose forked children keep
/// its sockets open.
class Lookout {
 public:
  /// A greeting is a signature or a header: a few bytes, which take no time once all have come.
  enum class Stage : std::uint8_t { Greeting, Data };

  /// One of `peers`, which are ranks of the job, that went so long ago that the call has failed.
  std::optional<int> missing(const Job& job, std::span<const int> peers, Stage stage);

 private:
  std::map<int, Deadline> graces_;
};

std::unique_ptr<Transport> make_gloo_transport(std::shared_ptr<GlooGroup> group);
std::unique_ptr<Mailbox> make_gloo_mailbox(std::shared_ptr<GlooGroup> group);

}  // namespace isograd
