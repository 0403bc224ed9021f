#pragma once

#include <c10/util/FunctionRef.h>

#include <cstddef>
#include <cstdint>
#include <unordered_set>
#include <vector>

#include "comm/tensor_pool.h"
#include "gradients/strategy.h"

namespace isograd {

/// Has autograd compute one model's gradients straight into shared memory.
///
/// An allocator is not told what a tensor is for. So this serves every allocation of a backward
/// pass that has exactly the size of a parameter, while it has room. Local and thread-safe.
class GradientPool {
 public:
  GradientPool(const BucketState& state, std::size_t bucket_bytes);
  /// For parameters whose gradients are all sharded.
  GradientPool(const Communicator& comm, const std::vector<at::Tensor>& parameters,
               std::size_t bucket_bytes);
  GradientPool(const GradientPool&) = delete;
  GradientPool& operator=(const GradientPool&) = delete;
  ~GradientPool();

  /// Between these calls a pass is known to have reached the model. Its first gradients may be
  /// allocated before that, so the pool that was closed last also serves the very next pass.
  void open();
  void close();

 private:
  static void* allocate(std::size_t bytes);

  /// The sizes that it serves, and how many bytes it may hold.
  struct Bounds {
    std::unordered_set<std::size_t> sizes;
    std::size_t capacity = 0;
    /// Before a gradient of one of these sizes, all pools give their idle memory back.
    std::unordered_set<std::size_t> outsizes;
  };
  enum class Gradient : std::uint8_t { Sharded, Adopted, Copied };
  static Bounds bounds_for(const std::vector<at::Tensor>& parameters, std::size_t model_bytes,
                           c10::function_ref<Gradient(std::size_t)> kind_of,
                           std::size_t bucket_bytes);
  GradientPool(const Communicator& comm, Bounds bounds);

  const Bounds bounds_;
  const TensorPool pool_;
};

}  // namespace isograd
