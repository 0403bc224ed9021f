"""Times the gpt workload with its layers split among the ranks, which all have the same batch.

The case "step" is a training step, and "token" a forward pass of one token that gives every rank
all logits.
"""

import gc
import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
import torch.distributed as dist
from gloo_groups import gloo_groups
from rounds import Contender, compete, start
from sharded_step import best_of
from sharders import ADAMW
from splitters import VOCABULARIES, Splitter, unsplit, with_dtensor, with_isograd
from torch.distributed.tensor import DTensor
from workloads import SplittableGpt, make_workload

_Call = Callable[[], torch.Tensor]


def _step(split: Splitter) -> _Call:
    work = make_workload("gpt", 0)
    model = SplittableGpt(work.model)
    loss = split(model)
    # One fused update cannot mix DTensors with plain tensors.
    groups = (
        [each for each in model.parameters() if isinstance(each, DTensor) == wanted]
        for wanted in (False, True)
    )
    optimizer = torch.optim.AdamW([{"params": each} for each in groups if each], **ADAMW)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        logits = model(work.inputs)
        with loss.context():
            value = loss.function(logits, work.targets)
            torch.autograd.backward(value)
        optimizer.step()
        return value.to_local() if isinstance(value, DTensor) else value

    return step


def _token(split: Splitter) -> _Call:
    work = make_workload("gpt", 0)
    model, token = SplittableGpt(work.model), work.inputs[:1, :1]
    split(model)

    @torch.no_grad()
    def forward() -> torch.Tensor:
        logits: torch.Tensor = model(token)
        logits.argmax().item()  # DTensor waits for its last collective only when this is read.
        return logits

    return forward


class _Case:
    """Makes the contenders of one case, each with a model of its own."""

    def __init__(self, name: str) -> None:
        self._trains = name == "step"
        self.vocabularies = [each for each in VOCABULARIES if self._trains or each != "split loss"]
        self._expected = self._try(unsplit)[1]

    def _try(self, split: Splitter) -> tuple[_Call, torch.Tensor]:
        """The call, and how much three steps lower the loss, or the logits."""
        if not self._trains:
            forward = _token(split)
            return forward, forward()
        step = _step(split)
        losses = [step().item() for _ in range(4)]
        return step, torch.tensor(losses[0] - losses[-1])

    def enter(self, name: str, settings: str, split: Splitter) -> Contender:
        call, result = self._try(split)
        error = torch.dist(result, self._expected) / self._expected.norm()
        if not error < 1e-3:
            raise RuntimeError(f"{name} ({settings}) has a relative error of {error}.")
        return Contender(name, settings, call)


def _variants(case: _Case, groups: Mapping[str, dist.ProcessGroup]) -> Iterator[Contender]:
    for (threads, group), vocabulary in itertools.product(groups.items(), case.vocabularies):
        settings = vocabulary if threads == "default" else f"{threads}, {vocabulary}"
        split = partial(with_dtensor, vocabulary=vocabulary, group=group)
        yield case.enter("DTensor", settings, split)


@torch.no_grad()
def _check_that_the_model_is_the_workloads() -> None:
    work = make_workload("gpt", 0)
    expected = work.model(work.inputs)
    torch.testing.assert_close(SplittableGpt(work.model)(work.inputs), expected)


def main() -> None:
    plan = start()
    _check_that_the_model_is_the_workloads()
    groups = gloo_groups()
    for name in plan.cases:
        case = _Case(name)
        ours = partial(with_isograd, vocabulary=case.vocabularies[0])
        contenders = [
            case.enter("alone", "default", unsplit),
            case.enter("isograd", case.vocabularies[0], ours),
            best_of(_variants(case, groups), plan),
        ]
        compete(name, contenders, plan)
        del contenders
        gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
