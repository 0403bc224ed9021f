#pragma once

// Sends values of the kinds that a checkpoint can hold: as JSON, with their tensors apart.

#include <ATen/core/ivalue.h>

#include <map>
#include <string>
#include <vector>

#include "checkpoint/json.h"
#include "comm/call_scope.h"
#include "sharding/optimizer.h"

namespace isograd::elastic {

using Tensors = std::map<std::string, at::Tensor>;

c10::IValue to_dict(const Fields& fields);
Fields to_fields(const c10::IValue& dict);

/// All about a value but the elements of its tensors.
class Form {
 public:
  /// Fills `tensors` with the value's, by their places in it.
  static Form of(const c10::IValue& value, Tensors& tensors);
  explicit Form(checkpoint::Json json) : json_(std::move(json)) {}

  struct TensorForm {
    std::vector<std::int64_t> sizes;
    at::TensorOptions options;
  };
  /// Those that were not on the CPU are given `device`.
  [[nodiscard]] std::map<std::string, TensorForm> tensors(c10::Device device) const;
  [[nodiscard]] c10::IValue fill(const Tensors& tensors) const;
  [[nodiscard]] const checkpoint::Json& json() const { return json_; }

 private:
  checkpoint::Json json_;
};

/// Collective. Returns the `value` of `root`. The other ranks get new tensors.
c10::IValue broadcast_value(const CallScope& scope, const c10::IValue& value, int root,
                            c10::Device device);

}  // namespace isograd::elastic
