#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "gradients/reducer.h"
#include "pipeline/layout.h"

namespace isograd {

/// A parameter or buffer that this rank's parts use.
struct Holding {
  at::Tensor tensor;
  bool is_buffer = false;
  /// Those that this rank knows in the unsplit model. The first is the same on all ranks.
  std::vector<std::string> names;
  std::set<int> parts;
  /// Set by `Holdings`: whether no earlier part, on another stage, uses it.
  bool is_first_user = true;
};

/// Finds out which stages share which tensors, and sums each gradient once over all ranks that hold
/// its parameter.
///
/// Tensors that the same parts use form a league with one reducer. All ranks close their reducers
/// in one order.
class Holdings {
 public:
  /// Collective. Gives every copy the values of its first user's in replica 0.
  Holdings(std::vector<Holding> holdings, const Layout& layout, const PipelineOptions& options,
           const std::shared_ptr<Communicator>& replicas);

  [[nodiscard]] const std::vector<Holding>& all() const { return holdings_; }
  /// Whether it is this rank's to update, and not a copy that is sent to it.
  [[nodiscard]] bool is_own(const Holding& holding) const;

  /// Collective. Sends the shared weights on, or says how their copies differ if they do.
  [[nodiscard]] std::string prepare_shared();

  /// Local. Sets the gradients aside, so that the coming passes start from none.
  void begin_step();
  /// Local. Says which part's backward comes next, and whether it is that part's last.
  void before_backward(int part, bool is_last);
  /// Collective. Leaves the sums of this step's gradients in the parameters.
  void reduce();
  /// Local. Multiplies this step's gradients by `factor`, and adds those that were set aside.
  void end_step(double factor);
  /// Local. Drops this step's gradients, and brings the others back.
  void undo_step();

  /// This rank's gradients.
  [[nodiscard]] std::vector<at::Tensor> gradients() const;

 private:
  struct League {
    std::vector<std::size_t> members;
    /// This rank's parts that use them, and those of which a backward is still to come.
    std::set<int> parts;
    std::set<int> unfinished;
    /// Over the ranks that hold them, if they are on several stages.
    std::shared_ptr<Communicator> stages;
    /// Null if this rank alone holds them.
    std::shared_ptr<Reducer> reducer;
  };

  void form_league(const std::set<int>& parts, const std::vector<std::size_t>& members,
                   const Layout& layout, const PipelineOptions& options,
                   const std::shared_ptr<Communicator>& replicas);
  [[nodiscard]] std::string compare_copies(const League& league) const;

  std::vector<Holding> holdings_;
  const Shared shared_;
  std::vector<League> leagues_;
  std::vector<at::Tensor> set_aside_;
  std::int64_t comparisons_ = 0;
};

}  // namespace isograd
