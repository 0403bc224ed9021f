"""Times how long a save keeps the training loop waiting. A case is "SHARDER MEGABYTES"."""

import random
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import sharders
import torch
import torch.distributed as dist
from rounds import Plan, record_times
from saving import trained
from step import run_on_cpus
from torch import nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.checkpoint.state_dict_saver import async_save

import isograd

#: Starts a save to a path, and returns the function that waits for its end.
Saver = Callable[[Path], Callable[[], object]]


def _torch_ddp(model: nn.Module, blocks: object, group: dist.ProcessGroup) -> sharders.Sharded:
    optimizer = torch.optim.AdamW(model.parameters(), **sharders.ADAMW)
    return nn.parallel.DistributedDataParallel(model, process_group=group), optimizer


def _blocking(sharded: sharders.Sharded, path: Path) -> Callable[[], object]:
    isograd.save(path, *sharded)
    return lambda: None


def _with_torch(sharded: sharders.Sharded, path: Path, **options: Any) -> Callable[[], object]:
    model, optimizer = get_state_dict(*sharded)
    future: Any = async_save(
        {"model": model, "optimizer": optimizer}, checkpoint_id=path, **options
    )
    return future.result  # type: ignore[no-any-return]


def _savers(sharder: str, megabytes: int, group: dist.ProcessGroup) -> dict[tuple[str, str], Saver]:
    ours = trained(getattr(sharders, sharder), megabytes)
    theirs = trained(sharders.fsdp2 if sharder == "level_3" else _torch_ddp, megabytes, group)
    with_torch = partial(_with_torch, theirs, process_group=group)
    # This stager keeps its buffers between saves. It copies before it returns, as the others do.
    stager = DefaultStager(
        StagingOptions(
            use_pinned_memory=False,
            use_shared_memory=False,
            use_async_staging=False,
            use_non_blocking_copy=False,
        )
    )
    return {
        ("save_async", "default"): lambda path: isograd.save_async(path, *ours).wait,
        ("save", "default"): partial(_blocking, ours),
        ("dcp.async_save", "default"): with_torch,
        ("dcp.async_save", "kept buffers"): partial(with_torch, async_stager=stager),
    }


def _stall_of(saver: Saver, path: Path) -> float:
    """Collective. That of the slowest rank."""
    dist.barrier()
    start = time.perf_counter()
    wait = saver(path)
    stall = torch.tensor(time.perf_counter() - start, dtype=torch.float64)
    wait()
    dist.all_reduce(stall, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        shutil.rmtree(path)
    return stall.item()


def measure(
    case: str, groups: Mapping[str, dist.ProcessGroup], plan: Plan, device: torch.device
) -> None:
    sharder, megabytes = case.split()
    savers = _savers(sharder, int(megabytes), groups["default"])
    stalls: dict[tuple[str, str], list[float]] = {name: [] for name in savers}
    order, same_on_all_ranks = list(savers), random.Random(0)
    # In the working directory, because /tmp may be memory.
    with tempfile.TemporaryDirectory(dir=".") as own:
        folder = [own]
        dist.broadcast_object_list(folder)
        for _ in range(1 + plan.rounds):
            same_on_all_ranks.shuffle(order)
            for name in order:
                stalls[name].append(_stall_of(savers[name], Path(folder[0], "checkpoint")))
    for (contender, settings), seconds in stalls.items():
        # The first save allocates the buffers.
        record_times(case, contender, settings, seconds[1:])


if __name__ == "__main__":
    run_on_cpus(measure)
