"""Times a training step with and without the checks that can be turned off."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from rounds import Plan, compete
from step import Case, run_on_cpus

import isograd

# The difference is smaller than the noise of one round, and a drift check's cycle has 64 steps.
_MORE_ROUNDS = 5


def measure(
    workload: str, groups: Mapping[str, dist.ProcessGroup], plan: Plan, device: torch.device
) -> None:
    case = Case(workload, groups, device)
    unchecked = partial(isograd.DistributedDataParallel, check_drift=False, check_finite=False)
    contenders = [
        case.enter("checked", "default", isograd.DistributedDataParallel),
        case.enter("unchecked", "default", unchecked),
    ]
    compete(workload, contenders, replace(plan, rounds=plan.rounds * _MORE_ROUNDS))


if __name__ == "__main__":
    run_on_cpus(measure)
