#pragma once

#include <ATen/autocast_mode.h>
#include <c10/core/DispatchKeySet.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace isograd {

/// While this lives, autocast is off on the calling thread, for every type of device.
class AutocastOffGuard {
 private:
  c10::impl::ExcludeDispatchKeyGuard guard_{c10::autocast_dispatch_keyset};
};

/// Autocast keeps its copy of each trainable weight until its outermost block ends. This drops all
/// those copies, except where autograd has saved one.
inline void clear_autocast_cache() {
  at::autocast::clear_cache();
}

}  // namespace isograd
