#pragma once

// The default generators of the CPU and of `device`, which may be the CPU.

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/functional.h>

#include <vector>

namespace isograd {

inline std::vector<at::Generator> generators_of(c10::Device device) {
  std::vector generators{at::globalContext().defaultGenerator(c10::kCPU)};
  if (!device.is_cpu()) {
    generators.push_back(at::globalContext().defaultGenerator(device));
  }
  return generators;
}

inline std::vector<at::Tensor> random_state(c10::Device device) {
  return c10::fmap(generators_of(device),
                   [](const at::Generator& each) { return each.get_state(); });
}

inline void set_random_state(c10::Device device, const std::vector<at::Tensor>& states) {
  auto state = states.begin();
  for (at::Generator& generator : generators_of(device)) {
    generator.set_state(*state++);
  }
}

}  // namespace isograd
