target_sources(isograd_plain PRIVATE
  lifeline.cpp
  membership.cpp
  node.cpp
  node_admission.cpp
  ownership.cpp)
target_sources(isograd PRIVATE
  beacon.cpp
  buffers.cpp
  engine.cpp
  engine_checkpoints.cpp
  engine_recovery.cpp
  engine_step.cpp
  generations.cpp
  generations_start.cpp
  meetings.cpp
  norm.cpp
  port_claim.cpp
  redistribution.cpp
  shard_store.cpp
  trainer.cpp
  units.cpp
  update.cpp
  values.cpp)
