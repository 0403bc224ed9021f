#pragma once

// Reads an optimizer's settings and state. A value of the wrong kind is a `UsageError` that says
// `name`.

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "sharding/optimizer.h"

namespace isograd {

/// Reads a bool, int, double or tensor of one element.
double number_of(const c10::IValue& value, const std::string& name);
std::tuple<double, double> pair_of(const c10::IValue& value, const std::string& name);
/// Reads a tensor with as many elements as `parameter`, and returns it `fitted`.
at::Tensor buffer_of(const c10::IValue& value, const std::string& name,
                     const at::Tensor& parameter);
/// `buffer`, or a copy if it differs from `parameter` in dtype, device, sizes or strides.
at::Tensor fitted(const at::Tensor& buffer, const at::Tensor& parameter);

/// A count of steps as Python's optimizers keep it.
c10::IValue step_field(std::int64_t steps);
/// Each tensor once, in order. A module lists a tied parameter once for each of its names.
std::vector<at::Tensor> distinct(std::vector<at::Tensor> parameters);
/// For a message. Numbers have all their digits.
std::string describe(const c10::IValue& value);

}  // namespace isograd
