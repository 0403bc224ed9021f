#pragma once

// Reads and writes the options and states of LibTorch's own optimizers by name.

#include <torch/optim.h>

#include <type_traits>

#include "sharding/fields.h"

namespace isograd {

namespace optim = torch::optim;

template <typename Algorithm, typename AlgorithmOptions, typename AlgorithmState>
struct Known {
  using Type = Algorithm;
  using Options = AlgorithmOptions;
  using State = AlgorithmState;
  const char* kind;
};

/// Calls `try_one` with each of LibTorch's optimizers, until it returns true.
template <typename Try>
bool any_known(Try try_one) {
  return try_one(Known<optim::AdamW, optim::AdamWOptions, optim::AdamWParamState>{"AdamW"}) ||
         try_one(Known<optim::Adam, optim::AdamOptions, optim::AdamParamState>{"Adam"}) ||
         try_one(Known<optim::SGD, optim::SGDOptions, optim::SGDParamState>{"SGD"}) ||
         try_one(
             Known<optim::RMSprop, optim::RMSpropOptions, optim::RMSpropParamState>{"RMSprop"}) ||
         try_one(Known<optim::Adagrad, optim::AdagradOptions, optim::AdagradParamState>{"Adagrad"});
}

/// Calls `visit` with the optimizer of LibTorch's that takes these options, if there is one.
template <typename Visit>
bool if_known(const optim::OptimizerOptions& options, Visit visit) {
  return any_known([&]<typename Candidate>(Candidate candidate) {
    const bool matches = typeid(options) == typeid(typename Candidate::Options);
    if (matches) {
      visit(candidate);
    }
    return matches;
  });
}

/// Calls `visit` with the name of each member of some options or state, and a reference to it.
template <typename Object, typename Visit>
void for_each_member(Object& object, Visit visit) {
#define ISOGRAD_MEMBER(name)                   \
  if constexpr (requires { object.name(); }) { \
    visit(#name, object.name());               \
  }
  ISOGRAD_MEMBER(alpha)
  ISOGRAD_MEMBER(amsgrad)
  ISOGRAD_MEMBER(betas)
  ISOGRAD_MEMBER(centered)
  ISOGRAD_MEMBER(dampening)
  ISOGRAD_MEMBER(eps)
  ISOGRAD_MEMBER(initial_accumulator_value)
  ISOGRAD_MEMBER(lr)
  ISOGRAD_MEMBER(lr_decay)
  ISOGRAD_MEMBER(momentum)
  ISOGRAD_MEMBER(nesterov)
  ISOGRAD_MEMBER(weight_decay)

  ISOGRAD_MEMBER(exp_avg)
  ISOGRAD_MEMBER(exp_avg_sq)
  ISOGRAD_MEMBER(grad_avg)
  ISOGRAD_MEMBER(max_exp_avg_sq)
  ISOGRAD_MEMBER(momentum_buffer)
  ISOGRAD_MEMBER(square_avg)
  ISOGRAD_MEMBER(step)
  ISOGRAD_MEMBER(sum)
#undef ISOGRAD_MEMBER
}

template <typename Object>
Fields fields_of(const Object& object) {
  Fields fields;
  for_each_member(object, [&]<typename Member>(const char* name, const Member& member) {
    if constexpr (std::is_same_v<Member, std::int64_t>) {
      fields[name] = step_field(member);
    } else if (const c10::IValue value(member); !value.isTensor() || value.toTensor().defined()) {
      fields[name] = value;
    }
  });
  return fields;
}

template <typename Object>
void assign(Object& object, const Fields& fields, const at::Tensor& parameter = {}) {
  for_each_member(object, [&]<typename Member>(const char* name, Member& member) {
    const auto found = fields.find(name);
    if (found == fields.end() || found->second.isNone()) {
      return;
    }
    if constexpr (std::is_same_v<Member, at::Tensor>) {
      member = buffer_of(found->second, name, parameter);
    } else if constexpr (std::is_arithmetic_v<Member>) {
      member = static_cast<Member>(number_of(found->second, name));
    } else {
      member = pair_of(found->second, name);
    }
  });
}

}  // namespace isograd
