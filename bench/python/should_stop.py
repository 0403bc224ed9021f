"""Times a training step with and without `should_stop`, and that call by itself."""

from collections.abc import Mapping
from dataclasses import replace

import torch
import torch.distributed as dist
from rounds import Contender, Plan, compete
from step import Case, run_on_cpus

import isograd

# The difference is smaller than the noise of one round.
_MORE_ROUNDS = 5


def measure(
    workload: str, groups: Mapping[str, dist.ProcessGroup], plan: Plan, device: torch.device
) -> None:
    step = Case(workload, groups, device).enter("step", "default", isograd.DistributedDataParallel)
    contenders = [
        step,
        Contender("step and call", "default", lambda: (step.call(), isograd.should_stop())),
        Contender("call", "default", isograd.should_stop),
    ]
    compete(workload, contenders, replace(plan, rounds=plan.rounds * _MORE_ROUNDS))


if __name__ == "__main__":
    run_on_cpus(measure)
