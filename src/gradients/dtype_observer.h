#pragma once

#include <c10/core/ScalarType.h>

#include <optional>
#include <set>
#include <utility>

namespace isograd {

/// While it lives, collects the `param_dtype` and `reduce_dtype` of each wrapper that its thread
/// makes. `verify` needs them for its tolerance, and never sees the wrappers of a user's step.
class DtypeObserver {
 public:
  DtypeObserver() : outer_(std::exchange(innermost(), this)) {}
  DtypeObserver(const DtypeObserver&) = delete;
  DtypeObserver& operator=(const DtypeObserver&) = delete;
  ~DtypeObserver() { innermost() = outer_; }

  static void report(std::optional<at::ScalarType> dtype) {
    if (dtype && innermost() != nullptr) {
      innermost()->dtypes_.insert(*dtype);
    }
  }
  [[nodiscard]] const std::set<at::ScalarType>& dtypes() const { return dtypes_; }

 private:
  static DtypeObserver*& innermost() {
    thread_local DtypeObserver* observer = nullptr;
    return observer;
  }

  DtypeObserver* const outer_;
  std::set<at::ScalarType> dtypes_;
};

}  // namespace isograd
