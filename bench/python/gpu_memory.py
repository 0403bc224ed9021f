"""Prints the peak reserved bytes of a GPU in training, on the rank where they are largest.

The arguments are the names of a sharder and of a workload. The host never waits for the device, so
the figure includes what running ahead costs. NCCL's own buffers are not included.
"""

import sys

import sharders
import torch
import torch.distributed as dist
from workloads import in_blocks, make_workload

import isograd

_STEPS = 20


def main() -> None:
    world = isograd.init()
    work = make_workload(sys.argv[2], dist.get_rank()).to(torch.device("cuda"))
    sharded = getattr(sharders, sys.argv[1])(*in_blocks(work.model), world)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(_STEPS):
        sharders.step(sharded, lambda model: work.loss(model(work.inputs), work.targets))
    peak = torch.tensor(torch.cuda.max_memory_reserved())
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print(peak.item())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
