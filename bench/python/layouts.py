"""The layouts whose memory is compared with a formula. Each takes a chain of linear layers."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import sharders
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import AdamW

import isograd

#: A training step on a batch.
Step = Callable[[torch.Tensor], None]
Layout = Callable[[nn.Sequential], Step]

_ALL_MB = 2**20


def _loss(output: torch.Tensor, targets: object = None) -> torch.Tensor:
    return output.square().mean()


def _step_of(sharded: sharders.Sharded) -> Step:
    return lambda batch: sharders.step(sharded, lambda model: _loss(model(batch)))


def data_parallel(model: nn.Sequential, sharder: sharders.Sharder, group: object = None) -> Step:
    return _step_of(sharder(model, list(model), group))


def _split(model: nn.Sequential, group: Any) -> None:
    plan = {str(index): ("colwise", "rowwise")[index % 2] for index in range(len(model))}
    isograd.tensor_parallel(model, plan, group)


def _tensor(model: nn.Sequential) -> Step:
    _split(model, None)
    return data_parallel(model, sharders.alone)


def _tensor_and_level_3(model: nn.Sequential) -> Step:
    pair, across = sharders.pairs_of_ranks()
    _split(model, pair)
    optimizer = isograd.ShardedOptimizer(model.parameters(), AdamW, across, **sharders.ADAMW)
    return _step_of((isograd.ShardedDataParallel(model, optimizer, list(model)), optimizer))


def _pipeline(model: nn.Sequential, level: int, keep_mb: int) -> Step:
    pipeline = isograd.Pipeline(model, _loss, stages=2)
    optimizer = isograd.ShardedOptimizer(
        pipeline.parameters(), AdamW, pipeline.data_group, **sharders.ADAMW
    )
    pipeline.shard(optimizer, list(model) if level == 3 else (), keep_mb=keep_mb)

    def step(batch: torch.Tensor) -> None:
        optimizer.zero_grad()
        pipeline.forward_backward(batch, batch)
        optimizer.step()

    return step


def _elastic(model: nn.Sequential) -> Step:
    """The trainer starts a job of its own, and then gives the default group."""
    dist.destroy_process_group()
    optimizer = AdamW(model.parameters(), **sharders.ADAMW)
    trainer = isograd.ElasticTrainer(model, optimizer, microbatches=8, sharding=2)

    def step(batch: torch.Tensor) -> None:
        trainer.step(lambda step, index: _loss(model(batch)))

    return step


LAYOUTS: Mapping[str, Layout] = {
    "tensor": _tensor,
    "tensor_level_3": _tensor_and_level_3,
    "pipeline_level_2": partial(_pipeline, level=2, keep_mb=0),
    "pipeline_level_2_kept": partial(_pipeline, level=2, keep_mb=_ALL_MB),
    "pipeline_level_3": partial(_pipeline, level=3, keep_mb=0),
    "pipeline_level_3_kept": partial(_pipeline, level=3, keep_mb=_ALL_MB),
    "elastic_level_2": _elastic,
}
