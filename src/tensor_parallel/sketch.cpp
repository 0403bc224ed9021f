#include "tensor_parallel/sketch.h"

#include <c10/util/hash.h>

#include <random>
#include <span>

#include "compat/tensor.h"
#include "device/tensors.h"
#include "gradients/replicas.h"

namespace isograd {
namespace {

constexpr std::int64_t kSampleSize = 512;

}  // namespace

void Sketch::add(const at::Tensor& tensor) {
  if (!tensor.has_storage() || tensor.is_meta() || is_python_subclass(tensor)) {
    return;
  }
  for (const std::int64_t size : tensor.sizes()) {
    checksum_ = c10::hash_combine(checksum_, size);
  }
  const at::Tensor plain = alias_of(tensor);
  if (!tensor.is_floating_point()) {
    checksum_ = c10::hash_combine(checksum_, checksum(plain));
    return;
  }
  // An odd stride visits all columns of the usual widths.
  const std::int64_t stride = (tensor.numel() / kSampleSize) | 1;
  const at::Tensor sample =
      plain.reshape({-1}).slice(0, 0, tensor.numel(), stride).contiguous().cpu().to(at::kFloat);
  std::minstd_rand choices;  // NOLINT(bugprone-random-generator-seed): the same on all ranks.
  for (const double value : std::span(sample.const_data_ptr<float>(), sample.numel())) {
    const auto choice = choices() >> 8U;
    sums_.at(choice / 2 % sums_.size()) += choice % 2 == 0 ? value : -value;
    squares_ += value * value;
  }
}

bool Sketch::is_close_to(const Sketch& other, double tolerance) const {
  double distance = 0;
  for (std::size_t index = 0; index < sums_.size(); ++index) {
    distance += std::pow(sums_.at(index) - other.sums_.at(index), 2);
  }
  // Written so that values that are not finite pass.
  const bool is_far = distance > tolerance * tolerance * std::max(squares_, other.squares_);
  return checksum_ == other.checksum_ && !is_far;
}

}  // namespace isograd
