"""Tensor subclasses that keep their values in inner tensors, such as quantised weights.

The reducer does not see the frozen ones: see `is_frozen_wrapper` in csrc/module_model.cpp.
"""

from collections.abc import Collection, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from isograd import _C
from isograd._groups import comm_of


def share_frozen_subclasses(
    module: nn.Module, ignored: Collection[str], group: dist.ProcessGroup, *, buffers: bool
) -> None:
    """Collective. Gives the inner tensors of frozen subclasses the values of the first rank's.

    Copying the outer tensor instead could quantise its values a second time.
    """
    holder = nn.Module()
    for name, tensor in (*module.named_parameters(), *(module.named_buffers() if buffers else ())):
        if _has_inner_tensors(tensor) and not tensor.requires_grad and name not in ignored:
            holder._buffers.update(_plain_tensors(name, tensor))
    if holder._buffers:
        # A reducer that connects compares the ranks' buffers, and then broadcasts them.
        _C.Reducer(holder, set(), lambda: comm_of(group), _C.ReducerOptions()).connect()


def _has_inner_tensors(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "__tensor_flatten__")


def _plain_tensors(name: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if _has_inner_tensors(value):
        for key in value.__tensor_flatten__()[0]:
            yield from _plain_tensors(f"{name}.{key}", getattr(value, key))
    elif isinstance(value, torch.Tensor):
        yield name, value
