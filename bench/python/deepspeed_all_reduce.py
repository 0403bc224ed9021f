"""Times a float32 sum beside DeepSpeed's in shared memory. Each case is a size in bytes."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from all_reduce import enter
from deepspeed_job import deepspeed_job
from rounds import compete


def main() -> None:
    with deepspeed_job() as (deepspeed, plan):
        group = dist.new_group(backend="isograd")
        assert isinstance(group, dist.ProcessGroup)
        backend: Any = group._get_backend(torch.device("cpu"))
        blocking = dist.AllreduceOptions()
        blocking.asyncOp = False
        for size in plan.cases:
            tensor = torch.empty(int(size) // torch.float32.itemsize)
            calls = {
                "isograd, bare": partial(backend.allreduce, [tensor], blocking),
                "DeepSpeed, bare": partial(torch.ops.deepspeed.inference_all_reduce_, tensor),
                "isograd, wrapped": partial(dist.all_reduce, tensor, group=group),
                "DeepSpeed, wrapped": partial(deepspeed.comm.inference_all_reduce, tensor),
            }
            compete(size, [enter(name, "default", tensor, c) for name, c in calls.items()], plan)


if __name__ == "__main__":
    main()
