"""Copies and compares the values in an optimizer's groups, and packs them for other ranks.

A value is plain if it is None, a number, a string or a tensor of one element, or a list, tuple or
dict of plain values. Anything else is opaque: it is never copied, and stays on its rank.
"""

import enum
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Group = dict[str, Any]


class Marker(enum.Enum):
    DELETED = enum.auto()
    OPAQUE = enum.auto()


@dataclass(frozen=True)
class _PackedTensor:
    value: Any
    dtype: torch.dtype
    shape: tuple[int, ...]
    # Ranks differ in the index of their device.
    device_type: str


class _OpaqueError(Exception):
    pass


def settings_of(group: Group) -> Group:
    return {name: value for name, value in group.items() if name not in ("params", "param_names")}


def copied(settings: Group) -> Group:
    """A copy in which the plain values can be edited in place."""
    copies = dict(settings)
    for name, value in settings.items():
        try:
            copies[name] = _map_tensors(value, lambda tensor: tensor.detach().clone())
        except _OpaqueError:
            continue
    return copies


def changes_in(now: Group, before: Group) -> Group:
    """The entries that are new or have changed, and `Marker.DELETED` for those that have gone."""
    changes: Group = {name: Marker.DELETED for name in before if name not in now}
    for name, value in now.items():
        if name not in before or not _same(value, before[name]):
            changes[name] = value
    return changes


def frozen(value: Any) -> Any:
    """A form that can be pickled, and compared by its `repr`. It may be `Marker.OPAQUE`."""
    try:
        return _map_tensors(
            value, lambda t: _PackedTensor(t.item(), t.dtype, tuple(t.shape), t.device.type)
        )
    except _OpaqueError:
        return Marker.OPAQUE


def thawed(value: Any) -> Any:
    """The inverse of `frozen`."""
    return _map_tensors(
        value, lambda t: torch.full(t.shape, t.value, dtype=t.dtype, device=t.device_type)
    )


def is_number(frozen_value: Any) -> bool:
    return isinstance(frozen_value, numbers.Number | _PackedTensor)


def _same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    packed = frozen(first)
    return packed is not Marker.OPAQUE and repr(packed) == repr(frozen(second))


def _map_tensors(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Rebuilds a plain value with its tensors converted."""
    if value is None or isinstance(value, float | int | str | Marker | numbers.Number):
        return value
    if isinstance(value, _PackedTensor) or (isinstance(value, torch.Tensor) and value.numel() == 1):
        return convert(value)
    if type(value) in (list, tuple):
        return type(value)(_map_tensors(item, convert) for item in value)
    if type(value) is dict and all(isinstance(key, int | str) for key in value):
        return {key: _map_tensors(item, convert) for key, item in value.items()}
    raise _OpaqueError
