#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <map>
#include <memory>
#include <string>
#include <vector>

namespace isograd {

class Communicator;

/// Named values, spelt as Python's optimizers spell them in either language. A value is None, a
/// bool, int, double, string or tensor, or a list, tuple or dict of values.
using Fields = std::map<std::string, c10::IValue>;

/// The field of a sharded optimizer's state that holds a 16-bit parameter in 32 bits.
inline constexpr const char* kMasterWeights = "master_weights";

/// How the library sees a C++ or Python optimizer, sharded or not.
class Optimizer {
 public:
  struct ParamGroup {
    std::vector<at::Tensor> parameters;
    Fields settings;
  };

  virtual ~Optimizer() = default;

  /// The name of the algorithm's class without its namespace, such as "AdamW".
  [[nodiscard]] virtual std::string kind() const = 0;
  [[nodiscard]] virtual std::vector<ParamGroup> groups() const = 0;
  /// Overwrites the group's settings that `settings` names and that this optimizer has a use for.
  virtual void set_settings(std::size_t group, const Fields& settings) = 0;

  /// One for each parameter, in the order of `groups`, and empty if it has no state. The tensors
  /// are the optimizer's own.
  ///
  /// In a sharded optimizer only a parameter's owners have its state. A sole owner has it as any
  /// optimizer would. Of several, each has its flat range of every tensor of the parameter's shape,
  /// and a copy of the other fields, whose tensors have no dimensions.
  [[nodiscard]] virtual std::vector<Fields> states() const = 0;
  /// Replaces all state with `states`, which have that form and which it may keep. It converts
  /// dtypes and devices, and drops master weights that it does not use. If it throws, nothing has
  /// changed.
  virtual void set_states(std::vector<Fields> states) = 0;

  /// Null unless the optimizer is sharded. Its parameters' layouts then say how.
  [[nodiscard]] virtual std::shared_ptr<Communicator> comm() const { return nullptr; }
};

}  // namespace isograd
