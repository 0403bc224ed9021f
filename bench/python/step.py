"""Times a training step. Each case is the name of a workload."""

import gc
import inspect
import statistics
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from gloo_groups import gloo_groups
from rounds import Contender, Plan, compete, race, start
from torch import nn
from torch.nn.parallel import DistributedDataParallel as TorchDdp
from workloads import make_workload

import isograd

Wrapper = Callable[[nn.Module], nn.Module]
Settings = Mapping[str, Any]

# The search for torch's best settings starts here, and keeps each change that wins a duel.
_FIRST_SETTINGS: Settings = {"threads": "default", "gradient_as_bucket_view": True}
_CHANGES = (
    ("threads", "SCHED_BATCH"),
    ("batched_grad_copy", True),
    ("static_graph", True),
    ("bucket_cap_mb", 1),
    ("bucket_cap_mb", 8),
    ("bucket_cap_mb", 128),  # One bucket for any workload.
    ("gradient_as_bucket_view", False),
)
_DUEL_ROUNDS = 3


class _Trainer:
    def __init__(self, workload: str, device: torch.device, wrap: Wrapper) -> None:
        self._work = make_workload(workload, dist.get_rank()).to(device)
        self._model = wrap(self._work.model)
        self._optimizer = torch.optim.AdamW(self._model.parameters(), 1e-5, fused=True)

    def step(self) -> None:
        self.compute_gradients()
        self._optimizer.step()

    def compute_gradients(self) -> None:
        self._optimizer.zero_grad()
        loss = self._work.loss(self._model(self._work.inputs), self._work.targets)
        torch.autograd.backward(loss)

    def flat_gradient(self) -> torch.Tensor:
        self.compute_gradients()
        return torch.cat([p.grad.flatten() for p in self._model.parameters() if p.grad is not None])


class Case:
    """Makes the contenders of one workload, each with a model of its own."""

    def __init__(
        self, workload: str, groups: Mapping[str, dist.ProcessGroup], device: torch.device
    ) -> None:
        self._workload = workload
        self._device = device
        self.groups = groups
        trainer = _Trainer(workload, device, lambda model: model)
        self._average = trainer.flat_gradient() / dist.get_world_size()
        dist.all_reduce(self._average)
        self.alone = Contender("alone", "default", trainer.step)

    def enter(self, name: str, settings: str, wrap: Wrapper) -> Contender:
        """Checks the second backward, because reducers rearrange their buckets after the first."""
        trainer = _Trainer(self._workload, self._device, wrap)
        trainer.compute_gradients()
        error = torch.dist(trainer.flat_gradient(), self._average) / self._average.norm()
        if not error < 1e-5:
            raise RuntimeError(f"{name} ({settings}) gave gradients with a relative error {error}.")
        return Contender(name, settings, trainer.step)

    def enter_torch(self, settings: Settings) -> Contender:
        flags = dict(settings)
        threads = flags.pop("threads")
        words = [] if threads == "default" else [threads]
        words += [name if v is True else f"{name}={v}" for name, v in flags.items() if v]
        wrap = partial(TorchDdp, process_group=self.groups[threads], **flags)
        return self.enter("torch DDP", ", ".join(words) or "default", wrap)


def best_of_torch(case: Case, plan: Plan) -> list[Contender]:
    """The search's winner, and its starting point in case noise misled it.

    Duels keep three models in memory, where one race of all settings would need dozens.
    """
    known = {"threads", *inspect.signature(TorchDdp.__init__).parameters}
    settings = _FIRST_SETTINGS
    first = best = case.enter_torch(settings)
    for name, value in _CHANGES:
        if name not in known or (name == "threads" and value not in case.groups):
            continue
        changed = {**settings, name: value}
        challenger = case.enter_torch(changed)
        old, new = race([best, challenger], _DUEL_ROUNDS, plan.turn_seconds)
        if statistics.median(n / o for n, o in zip(new, old, strict=True)) < 1:
            settings, best = changed, challenger
        del challenger
        gc.collect()  # torch's wrapper is part of a cycle.
    return [first] if best is first else [first, best]


def measure(
    workload: str, groups: Mapping[str, dist.ProcessGroup], plan: Plan, device: torch.device
) -> None:
    """Collective. `groups` are for torch's wrapper, by the name of their threads' policy."""
    case = Case(workload, groups, device)
    ours = case.enter("isograd", "default", isograd.DistributedDataParallel)
    compete(workload, [case.alone, ours, *best_of_torch(case, plan)], plan)


def run_on_cpus(measure_one: Callable[..., None]) -> None:
    plan = start()
    groups = gloo_groups()
    for workload in plan.cases:
        measure_one(workload, groups, plan, torch.device("cpu"))
        gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    run_on_cpus(measure)
