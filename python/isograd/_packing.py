"""Turns nests of containers into lists of tensors, and back."""

import pickle
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import _pytree

Tensors = list[torch.Tensor | None]


class Tree:
    """Nested containers, split into a list of their tensors and everything else."""

    def __init__(self, value: Any) -> None:
        # torch's containers would turn a shape into a tuple.
        leaves, self._spec = _pytree.tree_flatten(value, lambda each: isinstance(each, torch.Size))
        self.tensors: Tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
        self._others = {i: v for i, v in enumerate(leaves) if not isinstance(v, torch.Tensor)}

    def filled(self, tensors: Sequence[torch.Tensor | None]) -> Any:
        leaves: list[Any] = list(tensors)
        for index, value in self._others.items():
            leaves.insert(index, value)
        return _pytree.tree_unflatten(leaves, self._spec)


class _Slot:
    """Stands for a tensor in what is pickled."""


def pack(value: Any) -> Tensors:
    """A lone tensor is sent as it is, and any other value as its tensors and the pickled rest.

    A final None keeps a value with no tensors from looking like a lone tensor.
    """
    if isinstance(value, torch.Tensor):
        return [value]
    tree = Tree(value)
    rest = pickle.dumps(tree.filled([_Slot] * len(tree.tensors)))  # type: ignore[list-item]
    return [*tree.tensors, torch.frombuffer(bytearray(rest), dtype=torch.uint8), None]


def unpack(tensors: Tensors) -> Any:
    if len(tensors) == 1:
        return tensors[0]
    *values, rest, _ = tensors
    assert rest is not None
    found = iter(values)
    return _pytree.tree_map(
        lambda leaf: next(found) if leaf is _Slot else leaf,
        pickle.loads(bytes(rest.tolist())),
        is_leaf=lambda each: isinstance(each, torch.Size),
    )
