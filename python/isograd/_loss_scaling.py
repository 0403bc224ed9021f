"""Lets torch's GradScaler work on a pipeline stage that has no gradients.

A scaler learns of an overflow only from its optimizer's gradients, and raises if there are none.
A frozen stage has none, yet its scale must follow that of the other stages. torch has no hook for
this, so the scaler's search for overflows is wrapped. The wrapper acts only if the search has seen
no gradient, and the optimizer is that of a pipeline.
"""

import functools
import weakref
from typing import Any

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler

#: Whether each pipeline's latest step has overflowed. The pipeline that stepped last comes last.
_overflows: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()


def record_step(pipeline: nn.Module, *, overflowed: bool) -> None:
    _wrap_search()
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
def _wrap_search() -> None:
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
        found = search(self, optimizer, inv_scale, found_inf, *args, **kwargs)
        if found or (overflowed := _overflow_for(optimizer)) is None:
            return found
        return {found_inf.device: torch.full_like(found_inf, overflowed)}

    GradScaler._unscale_grads_ = wrapper  # type: ignore[method-assign]
