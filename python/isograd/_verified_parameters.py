"""Follows a model's parameters through the step that `verify` checks.

`parallelize_module` and `fully_shard` put new parameters, which are DTensors, in their places.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from isograd._dtensors import is_dtensor


@dataclasses.dataclass(frozen=True, eq=False)
class Place:
    """An entry in a module's table of parameters. It outlasts a change of the module's path."""

    module: nn.Module
    key: str
    original: Tensor

    @property
    def parameter(self) -> Tensor:
        """The original, unless another parameter with values has replaced it."""
        table = self.module._parameters
        # The table of a TorchScript module has no `get`.
        present = table[self.key] if self.key in table else None  # noqa: SIM401
        return present if isinstance(present, Tensor) and not present.is_meta else self.original


def places_in(model: nn.Module) -> dict[str, Place]:
    """By name. A tied parameter has several."""
    return {
        f"{path}.{key}" if path else key: Place(module, key, parameter)
        for path, module in model.named_modules()
        for key, parameter in module._parameters.items()
        if parameter is not None
    }


def watch_gradients(places: Mapping[str, Place], watcher: Callable[[str, Tensor], None]) -> None:
    """Has backward call `watcher(name, parameter)` for each gradient that it accumulates.

    If a tied parameter is replaced, its replacements are watched too.
    """
    counts = collections.Counter(id(place.original) for place in places.values())
    for name, place in places.items():
        hook = functools.partial(watcher, name)
        _hook_gradient(place.original, hook)
        if counts[id(place.original)] > 1 and not isinstance(place.module, torch.jit.ScriptModule):
            place.module.register_forward_pre_hook(_replacement_watcher(place.key, hook))


def _replacement_watcher(key: str, hook: Callable[[Tensor], None]) -> Callable[..., None]:
    # Only during forward does FSDP's module have the parameter that autograd sees.
    return lambda module, _inputs: _hook_gradient(module._parameters.get(key), hook)


def _hook_gradient(parameter: Tensor | None, hook: Callable[[Tensor], None]) -> None:
    if parameter is None or parameter.is_meta or not parameter.is_leaf:
        return
    if (
        parameter.requires_grad
        and hook not in (parameter._post_accumulate_grad_hooks or {}).values()
    ):
        parameter.register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]


def local_part(tensor: Any) -> tuple[Tensor, Tensor] | None:
    """This rank's part of a DTensor, and the index in the whole of each element of that part.

    A partial sum is added up first, as any operator that needs its value would, and the call is
    then collective. The result is None for any other tensor.
    """
    if not is_dtensor(tensor):
        return None
    from torch.distributed.tensor import Replicate, distribute_tensor

    mesh = tensor.device_mesh
    placements = [Replicate() if each.is_partial() else each for each in tensor.placements]
    with torch.no_grad():
        is_partial = tuple(placements) != tensor.placements
        local = (tensor.redistribute(mesh, placements) if is_partial else tensor).to_local()
        # torch's own way of dividing a tensor also covers uneven and strided shards.
        indices = torch.arange(tensor.numel()).view(tensor.shape)
        own = distribute_tensor(indices, mesh, placements, src_data_rank=None).to_local()
    local = local.wait() if hasattr(local, "wait") else local
    return local.detach(), own.flatten().cpu()
