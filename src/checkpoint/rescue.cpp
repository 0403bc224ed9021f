#include "checkpoint/rescue.h"

#include <isograd/error.h>

#include "base/text.h"
#include "comm/communicator.h"
#include "job/job.h"

namespace isograd::checkpoint {
namespace {

/// The part of the call that needs other ranks, and the remedy. Empty if there is none.
std::string part_that_needs_others(const TrainingState& training, const c10::IValue& rank_state) {
  const char* const restart = " Restart from the last checkpoint.";
  if (training.pipeline &&
      training.pipeline->world->info().size() > training.pipeline->replicas->info().size()) {
    return text("the pipeline's other stages.", restart);
  }
  if (training.tensor_size() > 1) {
    return text("the other ranks' slices of a tensor-parallel model.", restart);
  }
  for (const ModelEntry& entry : training.model.value_or(std::vector<ModelEntry>())) {
    const std::optional<FlatShards> weights = entry.weight_shards();
    if (weights && weights->comm->info().size() > 1) {
      return text("the other ranks' shards of '", entry.name, "'.", restart);
    }
  }
  if (training.optimizer && training.optimizer->comm()) {
    return "the sharded optimizer's state. The weights are whole, so leave the optimizer out.";
  }
  if (!rank_state.isNone()) {
    return "the other ranks' rank_state. Leave rank_state out.";
  }
  return {};
}

/// Keeps the error's type, by which a program knows that the job is over.
[[noreturn]] void raise_with(const Status& status, const std::string& more) {
  try {
    status.raise();
  } catch (const MismatchError& error) {
    throw MismatchError(error.what() + more);
  } catch (const TimeoutError& error) {
    throw TimeoutError(error.what() + more);
  } catch (const PeerError& error) {
    throw PeerError(error.what() + more);
  }
}

}  // namespace

void go_alone_if_job_failed(TrainingState& training, SaveOrLoad call,
                            const c10::IValue& rank_state) {
  const std::shared_ptr<Communicator> comm = training.comm();
  if (!comm || !comm->job().status().failed()) {
    return;
  }
  if (call == SaveOrLoad::Save) {
    training.check_no_half_update();
  }
  const std::string alone = text(call == SaveOrLoad::Save ? "save" : "load", " involves only rank ",
                                 comm->job().rank(), ", because the job has failed");
  if (const std::string part = part_that_needs_others(training, rank_state); !part.empty()) {
    raise_with(comm->job().status(), text("\n", alone, ", and so cannot include ", part));
  }
  warn(alone + ".");
  training.is_alone = true;
  training.pipeline = nullptr;
}

}  // namespace isograd::checkpoint
