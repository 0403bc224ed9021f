"""Finds and replaces the tensors in what a module takes or returns, however they are nested."""

import copy
import functools
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils import _pytree
from torch.utils.data import Dataset

from isograd import _C

#: What is never looked into. A value that refers to a module, an optimizer or a data set does not
#: contain their tensors.
_CLOSED = (
    *(torch.Tensor, type(None), int, float, str, bytes, torch.Size, type, types.ModuleType),
    *(torch.nn.Module, torch.optim.Optimizer, Dataset),
)


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    """The tensors among the items and attributes of `value`, at any depth."""
    if isinstance(value, torch.Tensor):
        return iter((value,))
    return (each for each in _walk(value) if isinstance(each, torch.Tensor))


def replace_in(value: Any, matches: Callable[[Any], bool], function: Callable[[Any], Any]) -> Any:
    """`value` with `function(each)` in place of each part that `matches`.

    The containers and objects on the way are copied, so `value` stays as it is. `function` is
    called once for each part, and always in the same order.
    """
    return _Replacement(matches, function).of(value)


class _Replacement:
    def __init__(self, matches: Callable[[Any], bool], function: Callable[[Any], Any]) -> None:
        self._matches, self._function = matches, function
        # By the original's id. Holding the original keeps that id from being reused.
        self._done: dict[int, tuple[Any, Any]] = {}

    def of(self, value: Any) -> Any:
        if id(value) not in self._done:
            result = self._function(value) if self._matches(value) else self._rebuilt(value)
            self._done[id(value)] = value, result
        return self._done[id(value)][1]

    def _rebuilt(self, value: Any) -> Any:
        if isinstance(value, _CLOSED):
            return value
        if type(value) in (tuple, list):
            return type(value)(map(self.of, value))
        if type(value) is dict:
            return {key: self.of(item) for key, item in value.items()}
        # A class that is registered with torch, or a named tuple, says how to rebuild it.
        children, spec = _pytree.tree_flatten(value, lambda each: each is not value)
        if not spec.is_leaf():
            return _pytree.tree_unflatten([self.of(child) for child in children], spec)
        if not any(map(self._matches, _walk(value))):
            return value
        if isinstance(value, tuple | set | frozenset):
            return type(value)([self.of(item) for item in value])
        if isinstance(value, types.MappingProxyType):
            return types.MappingProxyType(self.of(dict(value)))
        return self._copied(value)

    def _copied(self, value: Any) -> Any:
        result = copy.copy(value)
        if result is value:
            raise _C.UsageError(
                f"A {type(value).__name__} holds tensors, but copy.copy does not copy it. Keep the "
                "tensors in a tuple, a dict or a dataclass."
            )
        self._done[id(value)] = value, result  # Its parts may refer back to it.
        if isinstance(value, dict | list | deque):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                result[key] = self.of(item)
        # Both bypass `__setattr__`, which a frozen dataclass forbids.
        for name, item in getattr(value, "__dict__", {}).items():
            vars(result)[name] = self.of(item)
        for slot, item in _slots(value):
            slot.__set__(result, self.of(item))
        return result


def _walk(value: object) -> Iterator[object]:
    """`value` and everything in it, each once."""
    seen: dict[int, object] = {}
    pending = [value]
    while pending:
        each = pending.pop()
        if id(each) not in seen:
            seen[id(each)] = each
            yield each
            if not isinstance(each, _CLOSED):
                pending += reversed(_parts(each))


def _parts(value: Any) -> list[Any] | tuple[Any, ...]:
    if type(value) is tuple or type(value) is list:
        return value
    if type(value) is dict:
        return list(value.values())
    parts = [*getattr(value, "__dict__", {}).values(), *(item for _, item in _slots(value))]
    if isinstance(value, Mapping):
        return [*value.values(), *parts]
    return [*value, *parts] if isinstance(value, tuple | list | set | frozenset | deque) else parts


def _slots(value: object) -> Iterator[tuple[types.MemberDescriptorType, Any]]:
    kind: type = type(value)
    for slot in _slots_of_class(kind):
        try:
            yield slot, slot.__get__(value)
        except AttributeError:  # It has not been set.
            continue


@functools.lru_cache(maxsize=256)
def _slots_of_class(kind: type) -> list[types.MemberDescriptorType]:
    return [
        member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for member in vars(base).values()
        if isinstance(member, types.MemberDescriptorType)
    ]
