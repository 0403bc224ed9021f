"""Lets torch's GradScaler work where a rank cannot show it all gradients.

A scaler learns of an overflow only from its optimizer's gradients, and raises if there are none.
A frozen pipeline stage has none, yet its scale must follow that of the other stages. A rank that
has run out of batches does not call its scaler at all, yet must unscale its shards. Under tensor
parallelism a rank sees only its own slices. torch has no hook for these cases, so the scaler's
search for overflows is wrapped. In all other cases it works as before.
"""

import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler

from isograd import _C

#: Whether each pipeline's latest step has overflowed. The pipeline that stepped last comes last.
_overflows: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()
_listeners: weakref.WeakKeyDictionary[torch.optim.Optimizer, Callable[[torch.Tensor], None]] = (
    weakref.WeakKeyDictionary()
)


def listen(optimizer: torch.optim.Optimizer, listener: Callable[[torch.Tensor], None]) -> None:
    """`listener` gets the factor before a scaler multiplies the optimizer's gradients by it."""
    wrap_search()
    _listeners[optimizer] = listener


def unscale(groups: list[dict[str, Any]], factor: float) -> None:
    """Does to the gradients of `groups` what a scaler does, with the same collectives."""
    holder: Any = types.SimpleNamespace(param_groups=groups)
    search = inspect.unwrap(GradScaler._unscale_grads_)
    search(
        GradScaler("cpu"),
        holder,
        torch.tensor(factor, dtype=torch.float32),
        torch.zeros((), dtype=torch.float32),
        True,
    )


def record_step(pipeline: nn.Module, *, overflowed: bool) -> None:
    wrap_search()
    _overflows.pop(pipeline, None)
    _overflows[pipeline] = overflowed


def _overflow_for(optimizer: torch.optim.Optimizer) -> bool | None:
    """None unless the optimizer is a pipeline's. An empty one is taken for the latest's."""
    parameters = {each for group in optimizer.param_groups for each in group["params"]}
    for pipeline, overflowed in reversed(list(_overflows.items())):
        if not parameters or not parameters.isdisjoint(pipeline.parameters()):
            return overflowed
    return None


@functools.cache
def wrap_search() -> None:
    search = GradScaler._unscale_grads_

    @functools.wraps(search)
    def wrapper(
        self: GradScaler,
        optimizer: torch.optim.Optimizer,
        inv_scale: torch.Tensor,
        found_inf: torch.Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> dict[torch.device, torch.Tensor]:
        if listener := _listeners.get(optimizer):
            listener(inv_scale)
        found = search(self, optimizer, inv_scale, found_inf, *args, **kwargs)
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        for flag in found.values():
            _C.agree_on_overflow_of_slices(parameters, flag)
        if found or (overflowed := _overflow_for(optimizer)) is None:
            return found
        return {found_inf.device: torch.full_like(found_inf, overflowed)}

    GradScaler._unscale_grads_ = wrapper  # type: ignore[method-assign]
