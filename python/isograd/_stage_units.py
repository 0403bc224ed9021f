"""Finds the units of a pipeline's stage, from a list of modules of the whole model."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from isograd import _C
from isograd._blocks import is_called
from isograd._splitting import Component


def units_of(
    listed: Any, components: Iterable[Component], model_paths: Mapping[nn.Module, str]
) -> dict[nn.Module, list[str]]:
    """Each unit with all of its paths. `components` are those of this stage.

    A stage calls only its layers, so a listed module around some of them stands for those.
    """
    layers = [(each.path, each.owner) for each in components if isinstance(each.owner, nn.Module)]
    own: dict[nn.Module, list[str]] = {}
    for prefix, layer in layers:
        for path, module in layer.named_modules(prefix=prefix, remove_duplicate=False):
            own.setdefault(module, []).append(path)

    if isinstance(listed, str) and listed == "auto":
        listed = [layer for _, layer in layers]
    if isinstance(listed, str) or not isinstance(listed, Iterable):
        raise _C.UsageError(
            f'shard_parameters takes a list of submodules or "auto", but got {listed!r}.'
        )
    units = []
    for module in listed:
        if not isinstance(module, nn.Module) or (module not in own and module not in model_paths):
            raise _C.UsageError(f"shard_parameters has {module!r}, which is not in the model.")
        if module in own and is_called(module):
            units.append(module)
        elif module in own:
            units += [child for child in module.children() if is_called(child)]
        else:
            inside = set(module.modules())
            units += [layer for _, layer in layers if layer in inside]
    return {unit: own[unit] for unit in units}
