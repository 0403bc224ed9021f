#include <c10/core/GradMode.h>
#include <isograd/data_parallel.h>
#include <isograd/error.h>

#include "data_parallel/modules.h"
#include "gradients/reducer.h"

namespace isograd {
namespace {

std::shared_ptr<Reducer> connect(std::unique_ptr<Model> model, const Group& group,
                                 const DataParallelOptions& options) {
  const ReducerOptions all{options, /*share_initial_parameters=*/true,
                           /*share_initial_buffers=*/options.broadcast_buffers};
  auto reducer =
      Reducer::create(std::move(model), [group] { return Internals::channel(group); }, all);
  reducer->connect();
  return reducer;
}

}  // namespace

DataParallel::NoSync::NoSync(const std::shared_ptr<Reducer>& reducer)
    : reducer_(reducer), previous_(reducer->set_sync(false)) {}

DataParallel::NoSync::~NoSync() {
  if (const auto reducer = reducer_.lock()) {
    reducer->set_sync(previous_);
  }
}

DataParallel::DataParallel(std::shared_ptr<torch::nn::Module> model, const Group& group,
                           const DataParallelOptions& options)
    : reducer_(connect(model_of(std::move(model)), group, options)) {}

DataParallel::DataParallel(const torch::jit::Module& model, const Group& group,
                           const DataParallelOptions& options)
    : reducer_(connect(model_of(model), group, options)) {}

const std::shared_ptr<Reducer>& DataParallel::reducer() const {
  if (!reducer_) {
    throw UsageError("This DataParallel has been moved from.");
  }
  return reducer_;
}

DataParallel::NoSync DataParallel::no_sync() {
  return NoSync(reducer());
}

void DataParallel::count_samples(std::int64_t count) {
  reducer()->count_samples(count);
}

at::Tensor DataParallel::track(const at::Tensor& loss) {
  if (!loss.defined() || !loss.is_floating_point()) {
    throw UsageError("track needs a floating-point loss.");
  }
  const c10::AutoGradMode grad_mode(true);
  at::Tensor tracked = (loss.requires_grad() ? loss : loss.detach().requires_grad_()).alias();
  reducer()->track(tracked, Reducer::Forward::Synchronised);
  return tracked;
}

void DataParallel::join(const std::function<void()>& update) {
  while (reducer()->shadow_step()) {
    update();
  }
}

}  // namespace isograd
