"""Prints the bytes per parameter that training takes with the sharder or layout that is named.

A depth and a width may follow, for another model than the usual one.

That is the mean over the ranks of each one's highest proportional set size, less its size before
the model existed. It is read after each update, and after the forward and
the gradients of at least 16 layers, evenly spaced.
"""

import gc
import os
import re
import sys
from functools import partial
from pathlib import Path

import sharders
import torch
import torch.distributed as dist
from layouts import LAYOUTS, Layout, Step, data_parallel
from torch import nn

import isograd

_LAYERS = 16
_WIDTH = 2048
_ROWS = 16
_STEPS = 4


def _set_size() -> int:
    found = re.search(r"^Pss: +(\d+) kB", Path("/proc/self/smaps_rollup").read_text(), re.MULTILINE)
    assert found is not None
    return 1024 * int(found[1])


def _highest_size(layout: Layout, depth: int, width: int) -> int:
    sizes = []

    def sample(*unused: object) -> None:
        sizes.append(_set_size())

    def after_layer(layer: nn.Module, inputs: object, output: torch.Tensor) -> None:
        sample()
        output.register_hook(sample)  # type: ignore[no-untyped-call]

    def set_up() -> Step:
        """Keeps no reference to the layers, so that a pipeline frees those of other stages."""
        model = nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))
        watched = list(model)[:: depth // _LAYERS]
        for layer in watched:
            layer.register_forward_hook(after_layer)
        step = layout(model)
        for parameter in (p for layer in watched for p in layer.parameters()):
            parameter.register_post_accumulate_grad_hook(sample)  # type: ignore[no-untyped-call]
        return step

    step = set_up()
    # Ranks that split a layer, or form a pipeline, need the same batch.
    same_on_all_ranks = torch.Generator().manual_seed(0)
    for _ in range(_STEPS):
        step(torch.randn(_ROWS, width, generator=same_on_all_ranks))
        sample()
    return max(sizes)


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    isograd.init()
    group = dist.new_group(backend="gloo")
    assert isinstance(group, dist.ProcessGroup)
    name = sys.argv[1]
    layout = LAYOUTS.get(name) or partial(
        data_parallel, sharder=getattr(sharders, name), group=group
    )
    depth, width = map(int, sys.argv[2:] or (_LAYERS, _WIDTH))
    _highest_size(layout, _LAYERS, 128)  # Loads the code that training runs.
    gc.collect()
    dist.barrier()
    before = _set_size()
    dist.barrier()
    growth = torch.tensor(float(_highest_size(layout, depth, width) - before))
    dist.all_reduce(growth, dist.ReduceOp.AVG)
    if dist.get_rank() == 0:
        print(growth.item() / (depth * (width + 1) * width))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
