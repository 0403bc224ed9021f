"""Times a training step under two_hosts.py, and counts the bytes that cross between the hosts."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from rounds import Plan, compete, record_times
from step import Case, best_of_torch, run_on_cpus
from wire import bytes_per_call

import isograd


def measure(
    workload: str, groups: Mapping[str, dist.ProcessGroup], plan: Plan, device: torch.device
) -> None:
    if workload.endswith(" bytes"):
        return
    case = Case(workload, groups, device)
    ours = case.enter("isograd", "default", isograd.DistributedDataParallel)
    contenders = [ours, *best_of_torch(case, plan)]
    compete(workload, contenders, plan)
    for each in contenders:
        record_times(f"{workload} bytes", each.name, each.settings, [bytes_per_call(each.call)])


if __name__ == "__main__":
    run_on_cpus(measure)
