"""Compares a distributed step with the same step in one process."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules.dropout import _DropoutNd
from torch.optim import Optimizer

from isograd import _C, _pretrained, _verified_parameters
from isograd._clipping import clip_grad_norm
from isograd._data_parallel import DistributedDataParallel
from isograd._dtensors import is_dtensor
from isograd._groups import GroupLike, comm_of, group_or_default
from isograd._losses import Loss, value_and_count

_LossFunction = Callable[[Any, int], Loss]
_Returned = Optimizer | torch.Tensor | float
_Step = Callable[[Any], _Returned | Sequence[_Returned] | None]
_OptimizerFactory = Callable[[list[torch.Tensor]], Optimizer]


@dataclasses.dataclass(frozen=True)
class Difference:
    """A gradient, an updated weight or the clipping norm that is not that of one process."""

    #: The parameter's name, or "norm".
    name: str
    #: "gradient", "weight" or "norm".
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
    make_parallel: Callable[[], nn.Module] | None = None,
    optimizer: _OptimizerFactory | None = None,
    replicas: int | None = None,
    microbatches: int = 1,
    max_norm: float | None = None,
    tolerance: float | None = None,
    process_group: GroupLike | None = None,
) -> Verification:
    """Collective. Compares every gradient and updated weight of a step with one process's.

    `loss(model, batch)` returns that batch's mean loss, or that and its number of items. Batch
    `replica * microbatches + k` is a replica's micro-batch `k`. Every rank calls it for all
    batches, perhaps several times, and must get the same data each time.

    The step is this rank's loss on `wrap(model)`, by default a `DistributedDataParallel`. For any
    other, `step(model)` sets the model up and runs forward and backward. It may return its
    optimizers, before they have stepped. `optimizer(parameters)` makes that of one process, by
    default SGD with a learning rate of 1. Rank 0 prints the summary if anything differs.

    With `max_norm` the step also clips, and returns the 2-norm that it found, after any optimizers.
    `make_parallel()` makes the step's model, for a model that is split as it is built.
    """
    if wrap is not None and step is not None:
        raise _C.UsageError("verify takes wrap or step, not both.")
    if isinstance(make_model, nn.Module) or isinstance(make_parallel, nn.Module):
        raise _C.UsageError("verify needs a function that makes a new model, not a model.")
    group = group_or_default(process_group)
    wrapper = wrap or functools.partial(DistributedDataParallel, process_group=group)

    def wrapped_step(model: nn.Module) -> torch.Tensor | None:
        # torch's wrapper reduces only while it lives.
        wrapped = wrapper(model)
        no_sync = getattr(wrapped, "no_sync", contextlib.nullcontext)
        for index in range(microbatches):
            with no_sync() if index + 1 < microbatches else contextlib.nullcontext():
                value, _ = value_and_count(loss(wrapped, group.rank() * microbatches + index))
                torch.autograd.backward(value / microbatches)
        if max_norm is None:
            return None
        if all(map(is_dtensor, wrapped.parameters())):
            return nn.utils.clip_grad_norm_(wrapped.parameters(), max_norm)
        return clip_grad_norm(wrapped, max_norm)

    def make(factory: Callable[[], nn.Module]) -> _ModelUnderTest:
        return _ModelUnderTest(factory(), loss, step or wrapped_step, optimizer, max_norm)

    rows, without_dropout, summary = _C.verify(
        functools.partial(make, make_model),
        None if make_parallel is None else functools.partial(make, make_parallel),
        comm_of(group),
        step is not None,
        replicas,
        tolerance,
        microbatches,
        max_norm,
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
        max_norm: float | None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise _C.UsageError(f"verify's factory returned {type(model).__name__}, not a module.")
        _pretrained.fill(model, torch.device("cpu"))
        self.model = model
        self._loss = loss
        self._step = step
        self._factory = factory
        self._max_norm = max_norm
        self._optimizers: list[Any] = []
        self._places = _verified_parameters.places_in(model)
        for module in model.modules():
            if isinstance(module, nn.SyncBatchNorm):
                module.eval()

    local_part = staticmethod(_verified_parameters.local_part)

    def parameter(self, name: str) -> torch.Tensor | None:
        return self._places[name].parameter if name in self._places else None

    def watch_gradients(self, watcher: Callable[[str, torch.Tensor], None]) -> None:
        _verified_parameters.watch_gradients(self._places, watcher)

    def fsdp_dtypes(self) -> list[torch.dtype]:
        """The dtypes of the `MixedPrecisionPolicy` of each module under `fully_shard`."""
        policies = [module._get_fsdp_state()._mp_policy for module in self._fsdp_modules()]
        dtypes = (dtype for each in policies for dtype in (each.param_dtype, each.reduce_dtype))
        return [dtype for dtype in dtypes if dtype is not None]

    def _fsdp_modules(self) -> list[Any]:
        return [module for module in self.model.modules() if hasattr(module, "_get_fsdp_state")]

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

    def loss(self, batch: int) -> tuple[torch.Tensor, int | None]:
        return value_and_count(self._loss(self.model, batch))

    def step(self) -> tuple[bool, torch.Tensor | None]:
        result = self._step(self.model)
        for module in self._fsdp_modules():
            # While it is gathered, a module shows other parameters than those with the gradients.
            module.reshard()
        # A step that is a lambda may return its loss.
        if result is not None and not (isinstance(result, torch.Tensor) and self._max_norm is None):
            self._optimizers = list(result) if isinstance(result, Sequence) else [result]
        norm = None
        if self._optimizers and isinstance(self._optimizers[-1], torch.Tensor | float):
            norm = torch.as_tensor(self._optimizers.pop())
            norm = part[0] if (part := self.local_part(norm)) else norm
        if not all(hasattr(each, "param_groups") for each in self._optimizers):
            raise _C.UsageError(f"verify's step must return optimizers or None, not {result!r}.")
        if self._optimizers and self._factory is None:
            _C.refuse_lone_optimizer()
        if any(isinstance(m, nn.SyncBatchNorm) and m.training for m in self.model.modules()):
            _C.refuse_synchronised_norm()
        return bool(self._optimizers), norm

    def update(self, parameters: list[torch.Tensor]) -> None:
        # A multi-tensor kernel takes no mixture of DTensors and plain tensors.
        factory = self._factory or functools.partial(torch.optim.SGD, lr=1, foreach=False)
        for optimizer in self._optimizers or ([factory(parameters)] if parameters else []):
            optimizer.step()
