"""Times a training step at each level of sharding. Each case is the name of a workload."""

import gc
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

import sharders
import torch
import torch.distributed as dist
from rounds import Contender, Plan, compete, race
from step import run_on_cpus
from torch import nn
from workloads import in_blocks, make_workload

_DUEL_ROUNDS = 3

#: Each peer's settings, by the words that the report shows.
PEERS: Mapping[str, Mapping[str, sharders.Sharder]] = {
    "ZeRO": {"bucket views": sharders.zero, "": partial(sharders.zero, views=False)},
    "FairScale": {"": sharders.fairscale, "buckets": partial(sharders.fairscale, buffer=2**23)},
    "FSDP2": {"": sharders.fsdp2},
}


class Case:
    """Makes the contenders of one workload, each with a model of its own."""

    def __init__(self, workload: str, device: torch.device) -> None:
        self._workload = workload
        self._device = device
        self._expected_drop = self._try(sharders.unsharded, None)[1]

    def _try(
        self, sharder: sharders.Sharder, group: dist.ProcessGroup | None
    ) -> tuple[Callable[[], None], float]:
        """A step, and how much three of them lower this rank's loss."""
        work = make_workload(self._workload, dist.get_rank()).to(self._device)
        model, blocks = in_blocks(work.model)

        def loss_of(model: nn.Module) -> torch.Tensor:
            return work.loss(model(work.inputs), work.targets)

        before = loss_of(model).item()
        sharded = sharder(model, blocks, group)
        step = partial(sharders.step, sharded, loss_of)
        for _ in range(3):
            step()
        loss = loss_of(sharded[0])
        torch.autograd.backward(loss)
        return step, before - loss.item()

    def enter(
        self, name: str, settings: str, sharder: sharders.Sharder, group: dist.ProcessGroup | None
    ) -> Contender:
        step, drop = self._try(sharder, group)
        if name != "alone" and not abs(drop / self._expected_drop - 1) < 0.05:
            raise RuntimeError(f"{name} lowered the loss by {drop}, not {self._expected_drop}.")
        return Contender(name, settings or "default", step)

    def enter_own(self, *names: str) -> list[Contender]:
        """Each name is that of one of `sharders`, with spaces for underscores."""
        return [
            self.enter(name, "", getattr(sharders, name.replace(" ", "_")), None) for name in names
        ]


def best_of(challengers: Iterable[Contender], plan: Plan) -> Contender:
    """Compares two at a time, so only two models are in memory if `challengers` is lazy."""
    best = None
    for challenger in challengers:
        if best is not None:
            old, new = race([best, challenger], _DUEL_ROUNDS, plan.turn_seconds)
        if best is None or statistics.median(n / o for n, o in zip(new, old, strict=True)) < 1:
            best = challenger
        del challenger
        gc.collect()
    assert best is not None
    return best


def _variants(
    case: Case, peer: str, groups: Mapping[str, dist.ProcessGroup]
) -> Iterator[Contender]:
    for threads, group in groups.items():
        for settings, sharder in PEERS[peer].items():
            words = ", ".join(word for word in (threads, settings) if word not in ("", "default"))
            yield case.enter(peer, words, sharder, group)


def measure(
    workload: str,
    groups: Mapping[str, dist.ProcessGroup],
    plan: Plan,
    device: torch.device,
    peers: tuple[str, ...] = tuple(PEERS),
) -> None:
    """Collective. `groups` are for the peers, by the name of their threads' policy."""
    case = Case(workload, device)
    contenders = case.enter_own("alone", "level 1", "level 2", "level 3")
    contenders += [best_of(_variants(case, peer, groups), plan) for peer in peers]
    compete(workload, contenders, plan)


if __name__ == "__main__":
    run_on_cpus(measure)
