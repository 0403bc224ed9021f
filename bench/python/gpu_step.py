"""Times a training step on GPUs, over NCCL or, where ranks share a GPU, through the host."""

import gc
from collections.abc import Callable

import torch
import torch.distributed as dist
from gloo_groups import gloo_groups
from rounds import record_setup, start
from step import measure


def run_on_gpus(measure_one: Callable[..., None]) -> None:
    plan = start()
    device = torch.device("cuda", torch.cuda.current_device())
    if "cuda:nccl" in dist.get_backend_config():
        peer = "NCCL " + ".".join(map(str, torch.cuda.nccl.version()))  # type: ignore[no-untyped-call]
        group = dist.new_group(backend="nccl")
        assert isinstance(group, dist.ProcessGroup)
        groups = {"default": group}
    else:
        peer = "Gloo, as the ranks share the GPU"
        groups = gloo_groups()
    record_setup({"GPU": torch.cuda.get_device_name(), "peers over": peer})
    for workload in plan.cases:
        measure_one(workload, groups, plan, device)
        gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    run_on_gpus(measure)
