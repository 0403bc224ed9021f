#pragma once

#include <isograd/pipeline.h>

#include <memory>
#include <string>

#include "gradients/model.h"
#include "gradients/reducer.h"
#include "pipeline/stage_description.h"

namespace isograd {

/// Some of a stage's tensors, as a reducer takes them.
class StageModel final : public Model {
 public:
  void add(const StageTensor& used, const std::string& name) {
    (used.is_buffer ? tensors_.buffers : tensors_.parameters).push_back(used.tensor);
    (used.is_buffer ? names_.buffers : names_.parameters).push_back(name);
  }

  [[nodiscard]] ModelLists<at::Tensor> tensors() const override { return tensors_; }
  [[nodiscard]] ModelLists<std::string> names() const override { return names_; }

 private:
  ModelLists<at::Tensor> tensors_;
  ModelLists<std::string> names_;
};

inline ReducerOptions reducer_options_of(const PipelineOptions& options,
                                         std::shared_ptr<Step> step) {
  ReducerOptions result;
  result.bucket_bytes = options.bucket_bytes;
  result.overlap = options.overlap;
  result.check_drift = options.check_drift;
  result.check_finite = options.check_finite;
  result.step = std::move(step);
  return result;
}

}  // namespace isograd
