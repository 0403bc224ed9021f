"""Notices what a part of a model changes besides returning its result.

A stage that skips that part would not see such a change.
"""

import contextvars
import operator
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from isograd._outputs import _walk

_BOOKKEEPING = frozenset([*vars(nn.Module()), "_compiled_call_impl"])


def version_of(tensor: Tensor) -> int:
    """It grows with each change in place."""
    return 0 if tensor.is_inference() else tensor._version


class Contents:
    """Remembers the tensors, numbers and strings in some values, at any depth."""

    def __init__(self, values: Mapping[str, Any], may_change: Collection[int] | None) -> None:
        """`may_change` has the ids of the tensors that may change in place. None stands for all."""
        self._values, self._may_change = values, may_change
        # Holding the parts keeps their ids from being reused.
        self._parts = {name: list(_walk(value)) for name, value in values.items()}
        self._before = {name: self._summary(parts) for name, parts in self._parts.items()}

    def first_changed(self) -> str | None:
        for name, value in self._values.items():
            if self._summary(list(_walk(value))) != self._before[name]:
                return name
        return None

    def _summary(self, parts: list[object]) -> list[object]:
        summary: list[object] = []
        for part in parts:
            if isinstance(part, Tensor):
                may_change = self._may_change is None or id(part) in self._may_change
                summary.append((id(part), may_change or version_of(part)))
            elif isinstance(part, int | float | str):
                summary.append(part)
        return summary


def context_since(earlier: contextvars.Context) -> Iterator[tuple[str, Any]]:
    """The context variables that have been set since then, each after its items if it is a dict.

    transformers collects hidden states, attentions and router logits in such a variable.
    """
    for variable, value in contextvars.copy_context().items():
        if earlier.get(variable) is not value:
            for key, item in value.items() if isinstance(value, dict) else ():
                yield f"{variable.name}[{key!r}]", item
            yield variable.name, value


class Attributes:
    """Remembers the plain attributes of some modules, and the items of their lists and dicts."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        """`modules` are by path."""
        self._modules = modules
        self._before = {path: _attributes_of(module) for path, module in modules.items()}

    def changed(self) -> Iterator[tuple[str, str]]:
        """The module's path and the name of each attribute that is new, or has changed."""
        for path, module in self._modules.items():
            for name, now in _attributes_of(module).items():
                before = self._before[path].get(name, ())
                if len(now) != len(before) or not all(map(operator.is_, now, before)):
                    yield path, name


def _attributes_of(module: nn.Module) -> dict[str, tuple[object, ...]]:
    attributes = {}
    for name, value in vars(module).items():
        if name not in _BOOKKEEPING:
            items = value.values() if isinstance(value, dict) else value
            attributes[name] = (value, *items) if isinstance(value, list | dict) else (value,)
    return attributes
