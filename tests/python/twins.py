"""Compares a wrapped model with a twin that sees every rank's batches in one process."""

import contextlib
import copy

import torch
import torch.distributed as dist

import isograd


def batch(rank, step=0, sizes=(3, 4)):
    return torch.randn(sizes, generator=torch.Generator().manual_seed(1000 * step + rank))


class Layers(torch.nn.ModuleDict):
    """Named Linear(4, 4) layers. `forward` takes the route through them."""

    def __init__(self, names="abc"):
        super().__init__({name: torch.nn.Linear(4, 4) for name in names})

    def forward(self, x, route="abc"):
        for name in route:
            x = self[name](x).tanh()
        return x


class Twins:
    def __init__(self, factory=Layers, **options):
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        torch.manual_seed(self.rank)
        self.model = isograd.DistributedDataParallel(factory(), **options)
        torch.manual_seed(0)
        self.reference = factory()
        self.reference.no_sync = contextlib.nullcontext
        self.exact = True

    def step(self, work, divisor=None):
        """`work(model, rank)` runs one rank's forward and backward passes."""
        self.model.zero_grad()
        work(self.model, self.rank)
        self.run_reference(work, divisor or self.size)
        self.compare()
        self.update()

    def run_reference(self, work, divisor):
        self.reference.zero_grad()
        for rank in range(self.size):
            work(self.reference, rank)
        for parameter in self.reference.parameters():
            if parameter.grad is not None:
                parameter.grad = parameter.grad / divisor

    def pairs(self):
        return zip(self.model.parameters(), self.reference.parameters(), strict=True)

    def compare(self):
        tolerance = 0 if self.exact else 1e-5
        for own, twin in self.pairs():
            assert (own.grad is None) == (twin.grad is None)
            if twin.grad is not None:
                assert own.grad.layout == twin.grad.layout
                torch.testing.assert_close(
                    own.grad.to_dense(), twin.grad.to_dense(), rtol=tolerance, atol=tolerance
                )

    @torch.no_grad()
    def update(self):
        for own, twin in self.pairs():
            if own.grad is not None:
                own.sub_(own.grad / 4)
                twin.sub_(own.grad / 4)
            assert torch.equal(own, twin)

    def change(self, change):
        """Applies `change` to both plain models, with equal random numbers."""
        for module in self.model.module, self.reference:
            torch.manual_seed(7)
            change(module)

    def train(self, route="abc", steps=3):
        for step in range(steps):
            self.step(lambda model, rank, step=step: backward(model, rank, step, route))


def backward(model, rank, step=0, route="abc"):
    model(batch(rank, step), route).square().sum().backward()


def assert_equal_on_all_ranks(module):
    states = [None] * dist.get_world_size()
    dist.all_gather_object(states, copy.deepcopy(module.state_dict()))
    for state in states:
        torch.testing.assert_close(state, states[0], rtol=0, atol=0)
