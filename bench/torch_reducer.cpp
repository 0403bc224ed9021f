#include "torch_reducer.h"

#include <torch/csrc/distributed/c10d/reducer.hpp>

#include <cstdint>
#include <memory>
#include <numeric>
#include <type_traits>
#include <unordered_map>

namespace bench {
namespace {

using Buckets = std::vector<std::vector<std::size_t>>;
using Names = std::unordered_map<std::size_t, std::string>;
using Caps = std::vector<std::int64_t>;

// Releases after 2.9 appended two arguments to the constructor: first a list of bucket sizes, and
// then batched_grad_copy.
template <typename... Appended>
constexpr bool kReducerTakes =
    std::is_constructible_v<c10d::Reducer, std::vector<at::Tensor>, Buckets,
                            c10::intrusive_ptr<c10d::ProcessGroup>, std::vector<bool>, std::int64_t,
                            bool, bool, Names, std::int64_t, bool, bool, Appended...>;

template <typename... Arguments>
std::shared_ptr<c10d::Reducer> make_reducer(const ReducerSettings& settings,
                                            const Arguments&... arguments) {
  if constexpr (kReducerTakes<Caps, bool>) {
    return std::make_shared<c10d::Reducer>(arguments..., Caps{}, settings.batched_grad_copy);
  } else if constexpr (kReducerTakes<Caps>) {
    return std::make_shared<c10d::Reducer>(arguments..., Caps{});
  } else {
    return std::make_shared<c10d::Reducer>(arguments...);
  }
}

}  // namespace

std::vector<ReducerSettings> reducer_settings(const std::vector<GlooGroup>& groups) {
  std::vector<ReducerSettings> settings;
  for (const auto& [name, group] : groups) {
    settings.push_back({.name = name, .group = group});
    if (kReducerTakes<Caps, bool>) {
      settings.push_back(
          {.name = name + " with batched copies", .group = group, .batched_grad_copy = true});
    }
  }
  return settings;
}

Workload with_torch_reducer(const Workload& workload, const ReducerSettings& settings) {
  const std::vector<at::Tensor> parameters = workload.model->parameters();
  std::vector<std::size_t> first_bucket(parameters.size());
  std::iota(first_bucket.begin(), first_bucket.end(), 0);
  const auto reducer =
      make_reducer(settings, parameters, Buckets{first_bucket}, settings.group,
                   /*expect_sparse_gradients=*/std::vector<bool>{}, c10d::kDefaultBucketBytesCap,
                   /*find_unused_parameters=*/false, /*gradient_as_bucket_view=*/true, Names{},
                   c10d::kDefaultFirstBucketBytes, /*skip_all_reduce_unused_params=*/false,
                   /*use_python_reducer=*/false);
  return {workload.model, [reducer, forward = workload.loss] {
            reducer->prepare_for_forward();
            reducer->rebuild_buckets();
            torch::Tensor loss = forward();
            reducer->prepare_for_backward({});
            return loss;
          }};
}

}  // namespace bench
