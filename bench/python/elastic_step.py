"""Times a step of 8 micro-batches under the ElasticTrainer, and accumulated under a wrapper."""

import contextlib
from collections.abc import Callable

import torch
import torch.distributed as dist
from rounds import Contender, compete, start
from sharders import ADAMW
from workloads import Workload, make_workload

import isograd

_MICROBATCHES = 8


def _loss_of(workload: Workload, model: torch.nn.Module) -> torch.Tensor:
    return workload.loss(model(workload.inputs), workload.targets)


def _accumulation(name: str, level: int) -> Callable[[], None]:
    workload = make_workload(name, dist.get_rank())
    parameters = workload.model.parameters()
    optimizer: torch.optim.Optimizer
    model: isograd.DistributedDataParallel
    if level == 0:
        optimizer = torch.optim.AdamW(parameters, **ADAMW)
        model = isograd.DistributedDataParallel(workload.model)
    else:
        optimizer = isograd.ShardedOptimizer(parameters, torch.optim.AdamW, **ADAMW)
        model = isograd.ShardedDataParallel(workload.model, optimizer)
    own = _MICROBATCHES // dist.get_world_size()

    def step() -> None:
        optimizer.zero_grad()
        for index in range(own):
            with model.no_sync() if index + 1 < own else contextlib.nullcontext():
                (_loss_of(workload, model) / own).backward()  # type: ignore[no-untyped-call]
        optimizer.step()

    return step


def main(name: str = "gpt", level: int = 2) -> None:
    workload = make_workload(name, 0)
    optimizer = torch.optim.AdamW(workload.model.parameters(), **ADAMW)
    trainers: list[isograd.ElasticTrainer] = []
    plan = start(
        lambda: trainers.append(
            isograd.ElasticTrainer(workload.model, optimizer, _MICROBATCHES, sharding=level)
        )
    )

    def step() -> None:
        trainers[0].step(lambda step, index: _loss_of(workload, workload.model))

    contenders = [
        Contender("without", f"level {each}", _accumulation(name, each)) for each in (0, 2)
    ]
    compete(name, [Contender("ElasticTrainer", f"level {level}", step), *contenders], plan)


if __name__ == "__main__":
    main()
