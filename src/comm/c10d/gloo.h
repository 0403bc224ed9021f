#pragma once

#include <c10/util/intrusive_ptr.h>

#include <memory>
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

  /// Turns one of Gloo's errors into the job's failure, naming the rank behind it if there is one.
  [[noreturn]] void fail(const std::string& call, const std::exception& error) const;

 private:
  Team team_;
  c10::intrusive_ptr<c10d::Backend> backend_;
};

/// Gloo misses the death of a rank whose forked children keep its sockets open. A call that still
/// waits this long after the news has failed.
inline constexpr Milliseconds kGraceAfterDeath{500};

std::unique_ptr<Transport> make_gloo_transport(std::shared_ptr<GlooGroup> group);
std::unique_ptr<Mailbox> make_gloo_mailbox(std::shared_ptr<GlooGroup> group);

}  // namespace isograd
