#pragma once

#include <c10/core/Device.h>
#include <c10/util/intrusive_ptr.h>

#include <memory>
#include <string>

#include "base/deadline.h"
#include "job/store.h"

namespace c10d {
class Backend;
}  // namespace c10d

namespace isograd {

using BackendPtr = c10::intrusive_ptr<c10d::Backend>;

/// Makes the process groups that carry one kind of accelerator's tensors, as NCCL's carry CUDA's.
class ProcessGroupFactory {
 public:
  virtual ~ProcessGroupFactory() = default;

  [[nodiscard]] virtual const char* name() const = 0;
  /// Names the physical device, with the same text in every process that uses it.
  [[nodiscard]] virtual std::string identify(c10::Device device) const = 0;
  /// Collective and blocking. `store` serves only this group, and goes away when all ranks have
  /// returned. With `asyncOp` off, the group's calls run on the current stream. If a rank is
  /// missing they may hang on the device, until the group's `abort`.
  [[nodiscard]] virtual BackendPtr connect(const StorePtr& store, int rank, int size,
                                           c10::Device device, Milliseconds timeout) const = 0;
  /// Lets the calling thread query events while another thread captures a graph.
  virtual void allow_queries_during_capture() const = 0;
};

/// Thread-safe. `factory` must outlive every group.
void register_factory(c10::DeviceType type, const ProcessGroupFactory& factory);

/// Thread-safe. Returns null and sets `why_not` if `type` has no factory. CUDA's factory is in a
/// library of its own, which this loads, so that a program without CUDA tensors does not need CUDA.
const ProcessGroupFactory* find_factory(c10::DeviceType type, std::string& why_not);

}  // namespace isograd
