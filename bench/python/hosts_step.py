"""Times a training step under two_hosts.py, and counts the bytes that cross between the hosts."""

from collections.abc import Mapping
from pathlib import Path

import torch
import torch.distributed as dist
from rounds import Contender, Plan, compete, record_times
from step import Case, best_of_torch, run_on_cpus

import isograd

_COUNTED_STEPS = 3


def _bytes_on_the_wire() -> int:
    """In both directions, with the packets' headers."""
    dist.barrier()
    lines = Path("/proc/net/dev").read_text().splitlines()
    fields = next(line.partition(":")[2].split() for line in lines if "wire:" in line)
    dist.barrier()
    return int(fields[0]) + int(fields[8])


def _bytes_per_step(contender: Contender) -> float:
    before = _bytes_on_the_wire()
    for _ in range(_COUNTED_STEPS):
        contender.call()
    return (_bytes_on_the_wire() - before) / _COUNTED_STEPS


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
        record_times(f"{workload} bytes", each.name, each.settings, [_bytes_per_step(each)])


if __name__ == "__main__":
    run_on_cpus(measure)
