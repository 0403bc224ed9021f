"""The ways to shard a model that the benchmarks compare, all with fused AdamW."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import AdamW, Optimizer

import isograd

ADAMW: dict[str, Any] = {"lr": 1e-5, "fused": True}

Sharded = tuple[nn.Module, Optimizer]
#: Takes a model, the modules whose parameters may be sharded, and a group for the peers.
Sharder = Callable[..., Sharded]


def alone(model: nn.Module, blocks: Sequence[nn.Module], group: object) -> Sharded:
    return model, AdamW(model.parameters(), **ADAMW)


def unsharded(model: nn.Module, blocks: Sequence[nn.Module], group: object) -> Sharded:
    return isograd.DistributedDataParallel(model), AdamW(model.parameters(), **ADAMW)


def level_1(model: nn.Module, blocks: Sequence[nn.Module], group: object) -> Sharded:
    optimizer = isograd.ShardedOptimizer(model.parameters(), AdamW, **ADAMW)
    return isograd.DistributedDataParallel(model), optimizer


def level_2(model: nn.Module, blocks: Sequence[nn.Module], group: object) -> Sharded:
    return level_3(model, (), group)


def level_3(model: nn.Module, blocks: Sequence[nn.Module], group: object) -> Sharded:
    optimizer = isograd.ShardedOptimizer(model.parameters(), AdamW, **ADAMW)
    return isograd.ShardedDataParallel(model, optimizer, blocks), optimizer


@functools.cache
def pairs_of_ranks() -> tuple[dist.ProcessGroup, dist.ProcessGroup]:
    """Collective. The group of this rank and its neighbour, and that of one rank from each pair."""
    mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2))
    return mesh.get_group(1), mesh.get_group(0)


def hybrid_level_2(model: nn.Module, blocks: Sequence[nn.Module], group: object) -> Sharded:
    return hybrid_level_3(model, (), group)


def hybrid_level_3(model: nn.Module, blocks: Sequence[nn.Module], group: object) -> Sharded:
    pair, across = pairs_of_ranks()
    optimizer = isograd.ShardedOptimizer(model.parameters(), AdamW, pair, **ADAMW)
    return isograd.ShardedDataParallel(model, optimizer, blocks, replicate_group=across), optimizer


def torch_ddp(model: nn.Module, blocks: Sequence[nn.Module], group: dist.ProcessGroup) -> Sharded:
    parallel = nn.parallel.DistributedDataParallel(
        model, process_group=group, gradient_as_bucket_view=True
    )
    return parallel, AdamW(model.parameters(), **ADAMW)


def zero(
    model: nn.Module, blocks: Sequence[nn.Module], group: dist.ProcessGroup, views: bool = True
) -> Sharded:
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), AdamW, group, parameters_as_bucket_view=views, **ADAMW
    )
    parallel = nn.parallel.DistributedDataParallel(
        model, process_group=group, gradient_as_bucket_view=True
    )
    return parallel, optimizer


def fairscale(
    model: nn.Module, blocks: Sequence[nn.Module], group: dist.ProcessGroup, buffer: int = 0
) -> Sharded:
    oss = importlib.import_module("fairscale.optim").OSS
    wrapper = importlib.import_module("fairscale.nn.data_parallel").ShardedDataParallel
    optimizer = oss(model.parameters(), AdamW, group, **ADAMW)
    parallel = wrapper(
        model, optimizer, group, reduce_buffer_size=buffer, auto_refresh_trainable=False
    )
    # FairScale's buckets need their gradients zeroed, not dropped.
    if buffer:
        optimizer.zero_grad = parallel.zero_grad
    return parallel, optimizer


def fsdp2(model: nn.Module, blocks: Sequence[nn.Module], group: dist.ProcessGroup) -> Sharded:
    mesh = DeviceMesh.from_group(group, next(model.parameters()).device.type)
    for block in dict.fromkeys([*blocks, model]):
        fully_shard(block, mesh=mesh)
    return model, AdamW(model.parameters(), **ADAMW)


def step(sharded: Sharded, loss_of: Callable[[nn.Module], torch.Tensor]) -> None:
    model, optimizer = sharded
    optimizer.zero_grad()
    torch.autograd.backward(loss_of(model))
    optimizer.step()
