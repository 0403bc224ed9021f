"""Loads buffers that were saved with another shape, such as a quantization observer's.

Only a buffer's module knows whether it may change shape. A module that allows it resizes the buffer
in its `_load_from_state_dict` or in a hook that runs there.
"""

from collections.abc import Mapping

import torch
from torch import nn


class ResizedBuffers:
    def __init__(self) -> None:
        # By the buffer's name in the checkpoint.
        self.owners: dict[str, nn.Module] = {}

    def find_misfit(self, saved: Mapping[str, torch.Tensor]) -> str | None:
        """Names one of `saved` that its module would not take, and changes nothing."""
        for name in saved:
            if name not in self.owners:
                return name
        for module, buffers in self._by_module(saved).items():
            if not _would_load(module, buffers):
                return next(iter(buffers))
        return None

    def load(self, saved: Mapping[str, torch.Tensor]) -> None:
        for module, buffers in self._by_module(saved).items():
            before = dict(module._buffers.items())
            _load_buffers(module, buffers)
            # Other modules, or a pipeline, may refer to a tensor that the module has replaced.
            for leaf, old in before.items():
                new = module._buffers[leaf]
                if old is not None and new is not None and new is not old:
                    old.data = new.to(old)
                    module._buffers[leaf] = old

    def _by_module(
        self, saved: Mapping[str, torch.Tensor]
    ) -> dict[nn.Module, dict[str, torch.Tensor]]:
        groups: dict[nn.Module, dict[str, torch.Tensor]] = {}
        for name, value in saved.items():
            groups.setdefault(self.owners[name], {})[name] = value
        return groups


def _would_load(module: nn.Module, saved: Mapping[str, torch.Tensor]) -> bool:
    """Tries it on copies of the buffers, and puts the module's attributes back."""
    attributes = dict(vars(module))
    vars(module)["_buffers"] = {
        leaf: None if buffer is None else buffer.clone() for leaf, buffer in module._buffers.items()
    }
    try:
        return _load_buffers(module, saved)
    except Exception:
        return False
    finally:
        vars(module).clear()
        vars(module).update(attributes)


def _load_buffers(module: nn.Module, saved: Mapping[str, torch.Tensor]) -> bool:
    """Gives the module `saved` and its other buffers as they are. Says whether it took them."""
    own = {leaf: buffer for leaf, buffer in module._buffers.items() if buffer is not None}
    resized = {name.rpartition(".")[2]: value for name, value in saved.items()}
    state = own | {leaf: value.to(own[leaf], copy=True) for leaf, value in resized.items()}
    errors: list[str] = []
    with torch.no_grad():
        # Without its version, a module would take the state for an old one, and convert it.
        module._load_from_state_dict(state, "", {"version": module._version}, False, [], [], errors)
    return not errors and all(
        getattr(module, leaf).shape == value.shape for leaf, value in resized.items()
    )
