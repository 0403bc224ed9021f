"""Times a float32 sum beside DeepSpeed's in shared memory. Each case is a size in bytes."""

from functools import partial

import torch
import torch.distributed as dist
from all_reduce import enter
from deepspeed_job import deepspeed_job
from rounds import compete


def main() -> None:
    with deepspeed_job() as (_, plan):
        group = dist.new_group(backend="isograd")
        for size in plan.cases:
            tensor = torch.empty(int(size) // torch.float32.itemsize)
            calls = {
                "isograd": partial(dist.all_reduce, tensor, group=group),
                # DeepSpeed's bare operator, which has no fallback to Gloo and no wrapper around it.
                "DeepSpeed": partial(torch.ops.deepspeed.inference_all_reduce_, tensor),
            }
            compete(size, [enter(name, "default", tensor, c) for name, c in calls.items()], plan)


if __name__ == "__main__":
    main()
