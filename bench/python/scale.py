"""Times a step on a model, and on ten times its elements or tensors. Each case is a sharder."""

import gc
from collections.abc import Callable
from functools import partial

import sharders
import torch
import torch.distributed as dist
from rounds import Contender, compete, start
from workloads import SCALES, in_blocks, make_workload


def _step(case: str, size: str) -> Callable[[], None]:
    work = make_workload(size, dist.get_rank())
    model, blocks = in_blocks(work.model)

    def loss_of(model: torch.nn.Module) -> torch.Tensor:
        return work.loss(model(work.inputs), work.targets)

    if case == "start":
        return lambda: sharders.step(sharders.level_2(model, blocks, None), loss_of)
    return partial(sharders.step, getattr(sharders, case)(model, blocks, None), loss_of)


def main() -> None:
    plan = start()
    for case in plan.cases:
        compete(case, [Contender(size, "default", _step(case, size)) for size in SCALES], plan)
        gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
