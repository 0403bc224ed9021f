#pragma once

#include <c10/util/intrusive_ptr.h>

#include <memory>

#include "comm/c10d/library.h"
#include "comm/p2p_transport.h"

namespace c10d {
class Backend;
}  // namespace c10d

namespace isograd {

/// One of LibTorch's Gloo groups over a communicator's ranks.
class GlooGroup {
 public:
  /// Collective.
  explicit GlooGroup(GroupInfo info);
  GlooGroup(const GlooGroup&) = delete;
  GlooGroup& operator=(const GlooGroup&) = delete;
  ~GlooGroup();

  [[nodiscard]] const GroupInfo& info() const { return info_; }
  [[nodiscard]] c10d::Backend& backend() const { return *backend_; }
  /// For a failed job. Keeps the data of a late peer from reaching the tensors of an earlier call.
  void abort() const;

 private:
  GroupInfo info_;
  c10::intrusive_ptr<c10d::Backend> backend_;
};

struct GlooOptions {
  /// Whether floats are summed in rank order by isograd's kernels, and not by Gloo's all-reduce.
  bool keeps_rank_order = false;
  /// Whether the caller compares signatures before each collective. Only `barrier` then compares
  /// them here.
  bool caller_compares_signatures = false;
};

std::unique_ptr<Transport> make_gloo_transport(std::shared_ptr<GlooGroup> group,
                                               GlooOptions options);
std::unique_ptr<P2PTransport> make_gloo_p2p(std::shared_ptr<GlooGroup> group);

}  // namespace isograd
