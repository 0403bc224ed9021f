"""Times a float32 sum through torch.distributed. Each case is a size in bytes."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from gloo_groups import gloo_groups
from rounds import Contender, compete, start


def enter(name: str, settings: str, tensor: torch.Tensor, call: Callable[[], object]) -> Contender:
    """Checks `call`'s sum, and leaves zeros in `tensor`, which can be summed without overflow."""
    # Small integers add exactly in any order, and a prime period shows a misplaced chunk.
    pattern = (torch.arange(tensor.numel()) % 8191 + 1).float()
    tensor.copy_(pattern * (dist.get_rank() + 1))
    call()
    if not tensor.equal(pattern * sum(range(dist.get_world_size() + 1))):
        raise RuntimeError(f"{name} ({settings}) summed {tensor.nbytes} bytes wrongly.")
    tensor.zero_()
    return Contender(name, settings, call)


def main() -> None:
    plan = start()
    groups = gloo_groups()
    for size in plan.cases:
        tensor = torch.empty(int(size) // torch.float32.itemsize)
        call = partial(dist.all_reduce, tensor)
        ours = enter("isograd", "default", tensor, call)
        peers = [enter("Gloo", name, tensor, partial(call, group=g)) for name, g in groups.items()]
        compete(size, [ours, *peers], plan)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
