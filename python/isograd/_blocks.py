"""Finds a model's repeated blocks, such as the layers of a transformer."""

from collections import Counter

from torch import nn


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost modules with parameters that share a list with another of their class.

    A list is a `ModuleList` or a `Sequential`. The blocks come in the order of `model.modules()`.
    """
    children = [child for child in model.children() if any(True for _ in child.parameters())]
    counts = Counter(type(child) for child in children if is_called(child))
    is_list = isinstance(model, nn.ModuleList | nn.Sequential)
    blocks = []
    for child in children:
        blocks += [child] if is_list and counts[type(child)] > 1 else repeated_blocks(child)
    return list(dict.fromkeys(blocks))


def is_called(module: nn.Module) -> bool:
    """False for a mere container, such as a `ModuleList`."""
    return type(module).forward is not nn.Module.forward
