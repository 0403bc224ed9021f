"""Gives memory and values to those tensors of a pipeline's stage that are on the meta device."""

from collections.abc import Collection, Mapping
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from isograd import _C
from isograd._groups import _cpu_backend
from isograd._materialize import Initializer, _give_memory, _protected, _reset_of, _slots_of
from isograd._unwritten import Slot, is_unwritten, refusal

_Value = TypeVar("_Value")


def slots_in(roots: Mapping[str, nn.Module]) -> list[Slot]:
    """Those of these modules, which are by path, and of their submodules. Children come first."""
    paths = {m: path for name, root in roots.items() for path, m in root.named_modules(prefix=name)}
    modules: list[nn.Module] = []
    for root in roots.values():
        root.apply(modules.append)
    return [slot for module in dict.fromkeys(modules) for slot in _slots_of(module, paths[module])]


def of_rank_0(own: _Value, group: dist.ProcessGroup) -> _Value:
    """Collective. The value of the group's rank 0. Without a CPU backend, it is this rank's own."""
    values = [own]
    if _cpu_backend(group) is not None:
        dist.broadcast_object_list(values, group=group, group_src=0, device=torch.device("cpu"))
    return values[0]


def materialize(
    slots: list[Slot],
    real_elsewhere: Collection[str],
    device: torch.device,
    initialize: Initializer | None,
) -> list[Slot]:
    """Local. Initialises the stage's `slots`, and returns those that a checkpoint must fill."""
    meta = [slot for slot in slots if slot.tensor.is_meta]
    by_module: dict[nn.Module, list[Slot]] = {}
    for slot in meta:
        if slot.name in real_elsewhere:
            raise _C.UsageError(
                f"'{slot.name}' is on the meta device here, but not on rank 0 of the group. A "
                "stage does not get rank 0's values. Build the model in the same way on all ranks, "
                "and use isograd.load."
            )
        by_module.setdefault(slot.module, []).append(slot)
    for module, own in by_module.items():
        # What has values keeps them, such as a weight that is tied to an earlier module's.
        finished = [
            slot
            for slot in _slots_of(module, "")
            if not (slot.tensor.is_meta or is_unwritten(slot.tensor))
        ]
        tensors: dict[Slot, Tensor] = {slot: slot.tensor for slot in own}
        for tensor in tensors.values():
            _give_memory(tensor, device)
        with torch.no_grad(), _protected(finished):
            if initialize is not None:
                initialize(module)
            elif reset := _reset_of(module):
                reset()
        for slot, tensor in tensors.items():
            if slot.tensor is not tensor:
                raise _C.UsageError(
                    f"The initialiser has replaced '{slot.name}'. Write to the tensor in place, as "
                    "with `copy_`."
                )
    unwritten = [slot for slot in meta if is_unwritten(slot.tensor)]
    unsaved = [s for s in unwritten if s.attribute in s.module._non_persistent_buffers_set]
    if unsaved and initialize is None:
        raise refusal(
            unsaved,
            "No checkpoint holds a non-persistent buffer. Write it in reset_parameters or "
            "`initialize`, or make it on a real device.",
        )
    return unwritten
