"""Spreads finetune.py's model and optimizer over the ranks, and runs its steps."""

import argparse
import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F  # noqa: N812
from corpus import PADDING, Passage, padded
from torch.distributed.device_mesh import init_device_mesh

import isograd


def summed_loss(output: Any, targets: torch.Tensor) -> tuple[torch.Tensor, int]:
    """The loss summed over the predicted tokens, and their number."""
    logits = output.logits.flatten(0, 1).float()
    loss = F.cross_entropy(logits, targets.flatten(), ignore_index=PADDING, reduction="sum")
    return loss, int((targets != PADDING).sum())


class Trainer:
    """Follows `--tensor`, `--stages` and `--shard`. Every call is collective."""

    model: Any
    optimizer: torch.optim.Optimizer

    def __init__(self, module: torch.nn.Module, options: argparse.Namespace) -> None:
        self._options = options
        # A layer is split among neighbouring ranks, because they exchange the most.
        shape = (dist.get_world_size() // options.tensor, options.tensor)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor"))
        if options.tensor > 1:
            isograd.tensor_parallel(module, process_group=mesh.get_group("tensor"))
        group = mesh.get_group("data")
        units: Any = "auto" if options.shard == 3 else ()

        # Sharded weights can be gathered in the narrow dtype. The other layouts use autocast.
        gathers_narrow = options.shard == 3 and options.stages == 1
        self._autocasts = options.dtype == "bfloat16" and not gathers_narrow

        if options.stages > 1:
            self.model = isograd.Pipeline(
                module, summed_loss, options.stages, reduction="sum", process_group=group
            )
            group = self.model.data_group
            self.optimizer = self._make_optimizer(self.model, group)
            if options.shard >= 2:
                self.model.shard(self.optimizer, units)
        elif options.shard >= 2:
            self.optimizer = optimizer = self._make_optimizer(module, group)
            dtype = getattr(torch, options.dtype) if gathers_narrow else None
            self.model = isograd.ShardedDataParallel(module, optimizer, units, param_dtype=dtype)
        else:
            self.model = isograd.DistributedDataParallel(module, process_group=group)
            self.optimizer = self._make_optimizer(module, group)
        self._replicas = group
        #: Which copy of the model this rank has a part of.
        self.replica = group.rank()

    def _make_optimizer(self, module: torch.nn.Module, group: dist.ProcessGroup) -> Any:
        # As a group, because a stage may have nothing to train, and torch refuses an empty list.
        trained = [{"params": [each for each in module.parameters() if each.requires_grad]}]
        if self._options.shard == 0:
            return torch.optim.AdamW(trained, lr=self._options.lr)
        return isograd.ShardedOptimizer(trained, torch.optim.AdamW, group, lr=self._options.lr)

    def step(self, batch: list[Passage]) -> float:
        """Trains on the batch of all ranks, and returns its mean loss."""
        self.optimizer.zero_grad()
        if isinstance(self.model, isograd.Pipeline):
            with self._autocast():
                mean = float(self.model.forward_backward(*self._share(batch)))
        else:
            loss, tokens = self._loss_of_share(batch)
            # Ranks hold different numbers of tokens, so the mean of their means would be wrong.
            self.model.count_samples(tokens)
            torch.autograd.backward(loss)
            mean = self._mean(loss, tokens)
        isograd.clip_grad_norm(self.model, 1.0)
        self.optimizer.step()
        return mean

    @torch.no_grad()
    def evaluate(self, batch: list[Passage]) -> float:
        if isinstance(self.model, isograd.Pipeline):
            with self._autocast():
                return float(self.model.evaluate(*self._share(batch)))
        return self._mean(*self._loss_of_share(batch))

    @contextlib.contextmanager
    def whole_module(self) -> Iterator[Any]:
        """The module, for one replica to call by itself. A pipeline has none."""
        with self.model.gathered() if self._options.shard == 3 else contextlib.nullcontext():
            yield self.model.module

    def _autocast(self) -> torch.autocast:
        return torch.autocast("cpu", torch.bfloat16, enabled=self._autocasts)

    def _share(self, batch: list[Passage]) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
        return padded(batch[self.replica :: self._replicas.size()])

    def _loss_of_share(self, batch: list[Passage]) -> tuple[torch.Tensor, int]:
        inputs, targets = self._share(batch)
        with self._autocast():
            return summed_loss(self.model(**inputs, use_cache=False), targets)

    def _mean(self, loss: torch.Tensor, tokens: int) -> float:
        totals = torch.tensor([loss.item(), tokens], dtype=torch.float64)
        dist.all_reduce(totals, group=self._replicas)
        return float(totals[0] / totals[1])
