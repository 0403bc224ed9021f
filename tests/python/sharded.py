"""Compares a sharded model with a plain twin that sees every rank's batches."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn

import isograd
from twins import batch

# A matrix of this width has a slice on each of three ranks.
WIDTH = 100

every_level = pytest.mark.parametrize("level", [1, 2, 3])
sharded_gradients = pytest.mark.parametrize("level", [2, 3])


class Stack(nn.ModuleDict):
    """Named layers. `forward` takes the route through them."""

    def __init__(self, names="abc", bias=True):
        super().__init__({name: nn.Linear(WIDTH, WIDTH, bias=bias) for name in names})

    def forward(self, x, route=None):
        for name in self if route is None else route:
            x = self[name](x).tanh()
        return x


def rows(rank, step=0):
    return batch(rank, step, (3, WIDTH))


def loss_of(model, rank, step=0, *arguments):
    return model(rows(rank, step), *arguments).square().sum() / 10


def wrap(module, optimizer, level):
    if level == 1:
        return isograd.DistributedDataParallel(module)
    listed = module.children() if level == 3 else ()
    return isograd.ShardedDataParallel(module, optimizer, listed, bucket_cap_mb=0.001)


class ShardedTwins:
    def __init__(self, level, factory=Stack, optimizer_class=None, groups=None, **defaults):
        if optimizer_class is None:
            optimizer_class, defaults = torch.optim.SGD, {"lr": 0.1, "momentum": 0.5} | defaults
        groups = groups or (lambda module: module.parameters())
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        torch.manual_seed(self.rank)
        self.module = factory()
        self.optimizer = isograd.ShardedOptimizer(groups(self.module), optimizer_class, **defaults)
        self.model = wrap(self.module, self.optimizer, level)
        torch.manual_seed(0)
        self.reference = factory()
        self.reference.no_sync = contextlib.nullcontext
        self.plain = optimizer_class(groups(self.reference), **defaults)
        self.steps = 0
        self.tolerance = 1e-5

    def backward(self, work=None):
        """`work(model, rank)` runs one rank's forward and backward passes."""
        work = work or (lambda model, rank: loss_of(model, rank, self.steps).backward())
        self.optimizer.zero_grad()
        work(self.model, self.rank)
        self.plain.zero_grad()
        for rank in range(self.size):
            work(self.reference, rank)
        for parameter in self.reference.parameters():
            if parameter.grad is not None:
                parameter.grad = parameter.grad / self.size

    def update(self):
        self.optimizer.step()
        self.plain.step()
        self.steps += 1
        self.compare()

    def compare(self):
        torch.testing.assert_close(
            self.module.state_dict(),
            self.reference.state_dict(),
            rtol=self.tolerance,
            atol=self.tolerance,
        )

    def train(self, steps=3, work=None):
        for _ in range(steps):
            self.backward(work)
            self.update()
