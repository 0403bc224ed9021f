"""Times each level with no peers. Each case is the name of a workload."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from rounds import Contender, Plan, compete
from sharded_step import Case
from step import run_on_cpus


def measure(
    workload: str, groups: Mapping[str, dist.ProcessGroup], plan: Plan, device: torch.device
) -> None:
    case = Case(workload, device)
    contenders = case.enter_own("alone", "unsharded", "level 2", "level 3")
    local_step, token = case.enter_own("alone")[0].call, torch.zeros(1)

    def in_lockstep() -> None:
        """Sends one number, and so pays only for waiting for the slower rank in each step."""
        local_step()
        dist.all_reduce(token)

    compete(workload, [*contenders, Contender("in lockstep", "default", in_lockstep)], plan)


if __name__ == "__main__":
    run_on_cpus(measure)
