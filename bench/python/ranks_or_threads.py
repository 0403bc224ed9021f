"""Times ranks of one thread beside one process that has all their threads and rows.

Each case is the name of a workload. That process is rank 0, while the other ranks sleep.
"""

from collections.abc import Mapping

import sharders
import torch
import torch.distributed as dist
from rounds import Contender, Plan, compete
from sharded_step import Case
from step import run_on_cpus
from workloads import make_workload


class OneProcess(Contender):
    def __init__(self, workload: str) -> None:
        parts = [make_workload(workload, rank) for rank in range(dist.get_world_size())]
        inputs = torch.cat([part.inputs for part in parts])
        targets = torch.cat([part.targets for part in parts])
        trained, loss = sharders.alone(parts[0].model, (), None), parts[0].loss

        def step() -> None:
            if dist.get_rank() == 0:
                sharders.step(trained, lambda model: loss(model(inputs), targets))

        super().__init__("two threads", "default", step)

    def take_turn(self, seconds: float) -> float:
        torch.set_num_threads(dist.get_world_size() if dist.get_rank() == 0 else 1)
        self.call()  # A change of threads clears oneDNN's cache.
        time = super().take_turn(seconds)
        torch.set_num_threads(1)
        return time


class Ranks(Contender):
    def take_turn(self, seconds: float) -> float:
        self.call()
        return super().take_turn(seconds)


def measure(
    workload: str, groups: Mapping[str, dist.ProcessGroup], plan: Plan, device: torch.device
) -> None:
    case = Case(workload, device)
    contenders = [
        Ranks(each.name, each.settings, each.call)
        for each in case.enter_own("unsharded", "level 2")
    ]
    compete(workload, [OneProcess(workload), *contenders], plan)


if __name__ == "__main__":
    run_on_cpus(measure)
