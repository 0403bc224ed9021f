#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace isograd {

class Communicator;

/// How often a backward pass has reached each parameter, and in what order.
class Arrivals {
 public:
  explicit Arrivals(std::size_t parameters) : counts_(parameters), positions_(parameters) {}

  void begin_pass();
  void end_step();
  /// Returns whether it is the pass's first for that parameter.
  bool note(std::size_t parameter);

  [[nodiscard]] bool has_reached(std::size_t parameter) const { return counts_[parameter] > 0; }
  /// A pass that reached no parameter says nothing about the usual ones.
  [[nodiscard]] bool is_irregular(std::size_t parameter) const {
    return counts_[parameter] != 1 && reached_ > 0;
  }
  /// Collective. Sorts `parameters` by when the last rank has their gradients.
  void sort(Communicator& comm, std::vector<std::size_t>& parameters) const;

 private:
  std::vector<int> counts_;
  /// After how many others each was reached, in the step's last pass that did.
  std::vector<std::int32_t> positions_;
  std::int32_t reached_ = 0;
};

}  // namespace isograd
