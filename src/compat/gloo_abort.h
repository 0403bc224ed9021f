#pragma once

namespace c10d {
class Backend;
}  // namespace c10d

namespace isograd {

/// Closes the sockets of one of LibTorch's Gloo groups, which has no `abort` of its own. Its calls
/// then fail, except one that has received part of a message: that waits for its time-out, but
/// writes nothing more. Does nothing, and returns false, if Gloo does not run on its TCP transport.
bool abort_gloo(c10d::Backend& group);

}  // namespace isograd
