#include "verify/reference.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <isograd/error.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "base/text.h"
#include "compat/autocast.h"
#include "compat/graph_observer.h"
#include "device/random.h"
#include "device/tensors.h"
#include "gradients/replicas.h"
#include "verify/measures.h"

namespace isograd::verification {
namespace {

/// Elements per gradient in the evidence. With 1,024 replicas that is still no more than a large
/// parameter.
constexpr std::int64_t kSampleSize = 4096;
constexpr std::int64_t kSketchSize = 64;
/// A parameter with more uses is in a recurrent model, not tied across stages, so they are not
/// sampled.
constexpr std::size_t kMostUses = 64;

/// The elements where the error or the gradient is largest.
at::Tensor largest_elements(const View& actual, const at::Tensor& whole) {
  const at::Tensor expected = actual.judged(whole);
  const at::Tensor error = (actual.judged(actual.values) - expected).abs();
  const at::Tensor scores =
      (error / error.max()) + (expected.abs() / expected.abs().max()).nan_to_num();
  const at::Tensor chosen = std::get<1>(scores.topk(std::min(kSampleSize, scores.numel())));
  return actual.elements.defined() ? actual.elements.index_select(0, chosen) : chosen;
}

at::Tensor sample_of(const at::Tensor& gradient, const at::Tensor& elements) {
  return gradient.defined() ? values_of(gradient).index_select(0, elements).to(at::kDouble)
                            : at::zeros(elements.sizes(), at::kDouble);
}

/// Has the coming backward add the term of each use of `parameter`, times `weight`, to that use's
/// entry of `rows`.
void sample_each_use(const GraphObserver& graph, const at::Tensor& parameter,
                     const at::Tensor& elements, double weight, std::vector<at::Tensor>& rows) {
  const std::size_t uses = graph.count_uses(parameter);
  for (std::size_t use = 0; use < uses && uses <= kMostUses; ++use) {
    if (use == rows.size()) {
      rows.push_back(sample_of({}, elements));
    }
    graph.observe_use(parameter, use, [sum = rows[use], elements, weight](const at::Tensor& term) {
      sum.add_(sample_of(term, elements), weight);
    });
  }
}

/// The least precise dtype in the computation of `loss`.
at::ScalarType coarsest_under(const at::Tensor& loss) {
  at::ScalarType coarsest = loss.scalar_type();
  for (const at::ScalarType dtype : GraphObserver(loss).gradient_dtypes()) {
    coarsest = coarser(coarsest, dtype);
  }
  return coarsest;
}

void backward(const Loss& loss) {
  // The mean of no items is NaN, and adds nothing to the mean over all replicas.
  if (loss.value.requires_grad() && loss.count != 0) {
    const AutocastOffGuard no_autocast;
    loss.value.backward();
  }
}

}  // namespace

void seed_for(int replica, c10::Device device) {
  for (at::Generator& generator : generators_of(device)) {
    generator.set_current_seed(c10::default_rng_seed_val + replica);
  }
}

ReferenceRun::ReferenceRun(ModelUnderTest& tested, int replicas, int microbatches)
    : tested_(tested),
      snapshot_(tested.model()),
      microbatches_(microbatches),
      gradients_(snapshot_.parameters().size()) {
  for (const at::Tensor& buffer : tested.model().tensors().buffers) {
    buffers_.push_back(buffer.detach().clone());
  }
  std::set<bool> counted;
  std::set<std::vector<std::uint64_t>> distinct;
  for (int batch = 0; batch < replicas * microbatches; ++batch) {
    const Loss loss = forward(batch);
    counted.insert(loss.count.has_value());
    dtype_ = coarser(dtype_, coarsest_under(loss.value));
    backward(loss);
    add_gradients(weights_.emplace_back(loss.count.value_or(1)));
    distinct.insert(c10::fmap(snapshot_.parameters(), [](const at::Tensor& parameter) {
      return parameter.grad().defined() ? checksum(values_of(parameter.grad())) : 0;
    }));
  }
  if (counted.size() > 1) {
    throw UsageError("verify got a count with the losses of some batches. Give one for all.");
  }

  const double total = std::reduce(weights_.begin(), weights_.end());
  double squares = 0;
  std::int64_t elements = 0;
  for (auto& [sum, terms, sparse_dimensions] : gradients_) {
    if (sum.defined()) {
      sum.div_(total);
      terms /= total;
      squares += std::isfinite(terms) ? terms * terms : 0;
      elements += sum.numel();
    }
  }
  if (elements == 0) {
    throw UsageError(
        "verify has nothing to compare: no replica's loss gives a parameter a gradient. Compute it "
        "with the model that is passed in.");
  }
  if (weights_.size() > 1 && distinct.size() == 1) {
    throw UsageError(
        "verify got the same gradients for all batches, which would hide most faults. Have the "
        "loss choose its batch by its second argument.");
  }
  typical_ = std::sqrt(squares / static_cast<double>(elements));
  std::ranges::for_each(weights_, [&](double& weight) { weight /= total; });
}

void ReferenceRun::add_gradients(double weight) {
  for (std::size_t parameter = 0; parameter < gradients_.size(); ++parameter) {
    if (const at::Tensor& own = snapshot_.parameters()[parameter].grad(); own.defined()) {
      auto& [sum, terms, sparse_dimensions] = gradients_[parameter];
      const bool stays_sparse = own.is_sparse() && (!sum.defined() || sparse_dimensions > 0);
      sparse_dimensions = stays_sparse ? own.sparse_dim() : 0;
      const at::Tensor term = values_of(own).mul_(weight);
      terms += norm_of(term);
      sum = sum.defined() ? sum.add_(term) : term;
    }
  }
}

at::Tensor ReferenceRun::sketch() const {
  const at::Tensor sketch = at::zeros({std::ssize(gradients_), kSketchSize}, at::kDouble);
  for (std::int64_t index = 0; index < sketch.size(0); ++index) {
    if (const at::Tensor& values = gradients_[index].values; values.defined()) {
      const std::int64_t count = std::min(kSketchSize, values.numel());
      const std::int64_t stride = values.numel() / std::max<std::int64_t>(count, 1);
      sketch[index].narrow(0, 0, count).copy_(values.as_strided({count}, {stride}));
    }
  }
  return sketch.nan_to_num(0, 0, 0);
}

void ReferenceRun::begin_replica(int replica) {
  // Listed afresh, because a forward may have replaced one.
  const std::vector<at::Tensor> buffers = tested_.model().tensors().buffers;
  for (std::size_t index = 0; buffers.size() == buffers_.size() && index < buffers.size();
       ++index) {
    take_values(buffers[index], buffers_[index]);
  }
  seed_for(replica, snapshot_.device());
}

Loss ReferenceRun::forward(int batch) {
  if (batch % microbatches_ == 0) {
    begin_replica(batch / microbatches_);
  }
  for (const at::Tensor& parameter : snapshot_.parameters()) {
    parameter.mutable_grad().reset();
  }
  const std::vector<at::Tensor> before = random_state(snapshot_.device());
  const c10::AutoGradMode grad_mode(true);
  Loss loss = tested_.loss(batch);
  is_random_ |= !std::ranges::equal(before, random_state(snapshot_.device()), &at::Tensor::equal);
  if (!loss.value.defined() || loss.value.numel() != 1 || !loss.value.is_floating_point() ||
      loss.count.value_or(0) < 0) {
    throw UsageError(text("The loss of batch ", batch,
                          " must be a tensor of one float, and its count cannot be negative."));
  }
  return loss;
}

std::map<std::size_t, Evidence> ReferenceRun::examine(
    const std::map<std::size_t, WrongGradient>& wrong) {
  struct Samples {
    at::Tensor elements;
    std::vector<at::Tensor> batches;
    std::vector<at::Tensor> uses;
  };
  std::map<std::size_t, Samples> samples;
  for (const auto& [parameter, actual] : wrong) {
    samples[parameter].elements = largest_elements(actual.view, gradients_[parameter].values);
  }
  for (int batch = 0; batch < std::ssize(weights_); ++batch) {
    const Loss loss = forward(batch);
    const GraphObserver graph(loss.value);
    for (auto& [parameter, each] : samples) {
      sample_each_use(graph, snapshot_.parameters()[parameter], each.elements, weights_[batch],
                      each.uses);
    }
    backward(loss);
    for (auto& [parameter, each] : samples) {
      each.batches.push_back(sample_of(snapshot_.parameters()[parameter].grad(), each.elements));
    }
  }

  std::map<std::size_t, Evidence> evidence;
  for (const auto& [parameter, each] : samples) {
    const auto& [view, mean] = wrong.at(parameter);
    evidence[parameter] = {.actual = sample_of(view.values, each.elements),
                           .mean_of_copies = mean.defined() ? sample_of(mean, each.elements) : mean,
                           .expected = sample_of(gradients_[parameter].values, each.elements),
                           .batches = at::stack(each.batches),
                           .weights = at::tensor(weights_),
                           .microbatches = microbatches_,
                           .uses = each.uses.size() > 1 ? at::stack(each.uses) : at::Tensor()};
  }
  return evidence;
}

std::vector<at::Tensor> ReferenceRun::update(const std::vector<at::Tensor>& gradients) {
  std::vector<at::Tensor> parameters = snapshot_.parameters();
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    at::Tensor& parameter = parameters[index];
    parameter.mutable_grad().reset();
    if (gradients[index].defined()) {
      parameter.set_data(parameter.detach().to(widened(parameter.scalar_type())));
      const at::Tensor gradient = shaped_like(parameter, gradients[index]);
      const std::int64_t dimensions = gradients_[index].sparse_dimensions;
      parameter.mutable_grad() = dimensions > 0 ? gradient.to_sparse(dimensions) : gradient;
    }
  }
  tested_.update(parameters);
  return parameters;
}

}  // namespace isograd::verification
