"""Compares a distributed step with the same step in one process."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.dropout import _DropoutNd
from torch.optim import Optimizer

from isograd import _C, _pretrained
from isograd._data_parallel import DistributedDataParallel
from isograd._groups import comm_of, group_or_default
from isograd._losses import Loss, value_and_count

_LossFunction = Callable[[Any, int], Loss]
_Step = Callable[[Any], Optimizer | Sequence[Optimizer] | torch.Tensor | None]
_OptimizerFactory = Callable[[list[torch.Tensor]], Optimizer]


@dataclasses.dataclass(frozen=True)
class Difference:
    """A gradient or an updated weight that is not that of one process."""

    name: str
    #: "gradient" or "weight".
    of: str
    #: The largest on any rank, relative to one process's gradient or to its change to the weight.
    error: float
    ranks: list[int]
    #: As the lowest of those ranks sees it, such as "never_reduced".
    cause: str
    message: str


@dataclasses.dataclass(frozen=True)
class Verification:
    """The same on all ranks. It is true if nothing differs, and prints as its summary."""

    differences: list[Difference]
    #: Whether they were compared with dropout off, because the step draws other masks.
    without_dropout: bool
    summary: str

    @property
    def ok(self) -> bool:
        return not self.differences

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return self.summary


def verify(
    make_model: Callable[[], nn.Module],
    loss: _LossFunction,
    *,
    wrap: Callable[[Any], nn.Module] | None = None,
    step: _Step | None = None,
    optimizer: _OptimizerFactory | None = None,
    replicas: int | None = None,
    tolerance: float | None = None,
    process_group: dist.ProcessGroup | None = None,
) -> Verification:
    """Collective. Compares every gradient and updated weight of a step with one process's.

    `loss(model, replica)` returns that replica's mean loss, or that and its number of items. Every
    rank calls it for all replicas, perhaps several times, and must get the same batch each time.

    The step is this rank's loss on `wrap(model)`, by default a `DistributedDataParallel`. For any
    other, `step(model)` sets the model up and runs forward and backward. It may return its
    optimizers, before they have stepped. `optimizer(parameters)` makes that of one process, by
    default SGD with a learning rate of 1. Rank 0 prints the summary if anything differs.
    """
    if wrap is not None and step is not None:
        raise _C.UsageError("verify takes wrap or step, not both.")
    if isinstance(make_model, nn.Module):
        raise _C.UsageError("verify needs a function that makes a new model, not a model.")
    group = group_or_default(process_group)
    wrapper = wrap or functools.partial(DistributedDataParallel, process_group=group)

    def wrapped_step(model: nn.Module) -> None:
        # torch's wrapper reduces only while it lives.
        wrapped = wrapper(model)
        torch.autograd.backward(value_and_count(loss(wrapped, group.rank()))[0])

    def make() -> _ModelUnderTest:
        return _ModelUnderTest(make_model(), loss, step or wrapped_step, optimizer)

    rows, without_dropout, summary = _C.verify(
        make, comm_of(group), step is not None, replicas, tolerance
    )
    return Verification([Difference(*row) for row in rows], without_dropout, summary)


class _ModelUnderTest:
    """The Python side of `ModelUnderTest` in src/verify/verify.h."""

    def __init__(
        self,
        model: nn.Module,
        loss: _LossFunction,
        step: _Step,
        factory: _OptimizerFactory | None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise _C.UsageError(f"verify's factory returned {type(model).__name__}, not a module.")
        _pretrained.fill(model, torch.device("cpu"))
        self.model = model
        self._loss = loss
        self._step = step
        self._factory = factory
        self._optimizers: list[Any] = []
        for module in model.modules():
            if isinstance(module, nn.SyncBatchNorm):
                module.eval()

    def zero_dropout(self) -> None:
        for module in self.model.modules():
            if isinstance(module, _DropoutNd):
                module.p = 0.0
            elif isinstance(module, nn.RNNBase | nn.MultiheadAttention):
                module.dropout = 0.0

    def stop_training(self) -> None:
        for module in self.model.modules():
            if not hasattr(module, "running_mean") and not isinstance(module, nn.RNNBase):
                module.training = False

    def loss(self, replica: int) -> tuple[torch.Tensor, int | None]:
        return value_and_count(self._loss(self.model, replica))

    def step(self) -> bool:
        result = self._step(self.model)
        # A step that is a lambda may return its loss.
        if result is not None and not isinstance(result, torch.Tensor):
            self._optimizers = list(result) if isinstance(result, Sequence) else [result]
        if not all(hasattr(each, "param_groups") for each in self._optimizers):
            raise _C.UsageError(f"verify's step must return optimizers or None, not {result!r}.")
        if self._optimizers and self._factory is None:
            _C.refuse_lone_optimizer()
        if any(isinstance(m, nn.SyncBatchNorm) and m.training for m in self.model.modules()):
            _C.refuse_synchronised_norm()
        return bool(self._optimizers)

    def update(self, parameters: list[torch.Tensor]) -> None:
        factory = self._factory or functools.partial(torch.optim.SGD, lr=1)
        for optimizer in self._optimizers or ([factory(parameters)] if parameters else []):
            optimizer.step()
