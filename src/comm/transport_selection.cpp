#include "comm/transport_selection.h"

#include "comm/c10d/gloo.h"
#include "comm/layered.h"
#include "comm/shm/shm.h"

namespace isograd {

HostTransports select_transports(const JobContext& context,
                                 const std::shared_ptr<const GroupInfo>& info) {
  const Settings& settings = context.settings;
  const bool may_share = settings.transport == TransportChoice::Automatic;
  if (may_share) {
    if (const auto segment = ShmSegment::connect(*info, context.host, settings.chunk_bytes)) {
      return {make_shm_transport(segment), make_shm_p2p(segment)};
    }
  }
  const auto gloo = std::make_shared<GlooGroup>(*info);
  // Layers sum within each host first, which is not rank order.
  if (may_share && !settings.exact) {
    if (auto layered = make_layered_transport(info, gloo, context.host, settings.chunk_bytes)) {
      return {std::move(layered), make_gloo_p2p(gloo)};
    }
  }
  return {make_gloo_transport(gloo, {.keeps_rank_order = settings.exact}), make_gloo_p2p(gloo)};
}

}  // namespace isograd
