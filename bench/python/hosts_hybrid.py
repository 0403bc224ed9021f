"""Counts the bytes that cross between the hosts of two_hosts.py, with and without hybrid sharding.

Each case is a workload's name, then "step" or "forward", then "bytes". A forward pass at level 3
gathers all weights and sends nothing else, so its bytes show where the weights travel.
"""

import gc
from collections.abc import Callable
from functools import partial

import sharders
import torch
import torch.distributed as dist
from rounds import record_times, start
from torch import nn
from wire import bytes_per_call
from workloads import in_blocks, make_workload

_SHARDERS = {
    "hybrid level 2": sharders.hybrid_level_2,
    "hybrid level 3": sharders.hybrid_level_3,
    "level 3": sharders.level_3,
}


def _prepare(workload: str, phase: str, sharder: sharders.Sharder) -> Callable[[], object]:
    work = make_workload(workload, dist.get_rank())

    def loss_of(model: nn.Module) -> torch.Tensor:
        return work.loss(model(work.inputs), work.targets)

    sharded = sharder(*in_blocks(work.model), None)
    step = partial(sharders.step, sharded, loss_of)
    step()
    return step if phase == "step" else torch.no_grad()(partial(loss_of, sharded[0]))


def main() -> None:
    plan = start()
    for case in plan.cases:
        workload, phase, _ = case.split()
        size = sum(each.nbytes for each in make_workload(workload, 0).model.parameters())
        record_times(case, "model", "default", [size])
        for name, sharder in _SHARDERS.items():
            sent = bytes_per_call(_prepare(workload, phase, sharder))
            record_times(case, name, "default", [sent])
            gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
