"""Finds the tensors of a model from the meta device that nothing has given values.

New memory is filled with a mark. Whatever writes the tensor removes the mark, be it an initialiser,
a checkpoint or an edit through `.data`.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo

from isograd import _C

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Slot:
    """A place in which a model has a parameter or a buffer."""

    module: nn.Module
    attribute: str
    # The name in the whole model.
    name: str

    @property
    def table(self) -> dict[str, Any]:
        module = self.module
        return module._parameters if self.attribute in module._parameters else module._buffers

    @property
    def tensor(self) -> Any:
        """None if it has been removed."""
        # The tables of a TorchScript module have no `get`.
        return self.table[self.attribute] if self.attribute in self.table else None  # noqa: SIM401


def mark(tensor: Tensor) -> Tensor:
    bits, pattern = _bits_and_pattern(tensor)
    bits.fill_(pattern)
    return tensor


def is_unwritten(tensor: Tensor | None) -> bool:
    """Of released weights, it reads this rank's range."""
    if tensor is not None and _C.is_sealed(tensor):
        _, tensor = _C.local_range(tensor)
    if tensor is None or tensor.numel() == 0:
        return False
    # A cast to a `param_dtype` may turn the mark into another NaN.
    if tensor.dtype != _C.stored_dtype(tensor):
        return bool(tensor.isnan().any())
    bits, pattern = _bits_and_pattern(tensor)
    marked = bits == pattern
    # Among bytes, the pattern is an ordinary value.
    return bool(marked.all() if tensor.dtype in (torch.int8, torch.uint8) else marked.any())


def _bits_and_pattern(tensor: Tensor) -> tuple[Tensor, int]:
    values = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
    size = values.element_size()
    # With all bits set, a float is a NaN, and not the one that `float("nan")` gives.
    byte = b"\xff" if values.is_floating_point() else b"\xa5"
    return values.view(_INTEGERS[size]), int.from_bytes(byte * size, "little", signed=True)


def refusal(slots: list[Slot], remedy: str) -> _C.UsageError:
    more = f" and {len(slots) - 1} more" if len(slots) > 1 else ""
    return _C.UsageError(
        f"Nothing has written all of '{slots[0].name}'{more}, which the model had on the meta "
        f"device. {remedy}"
    )


class Guard:
    """Refuses to call a module until the tensors in `slots` have been written, and then goes away.

    The module is the tensors' unit, or else the model, so that they are whole when it is called.
    """

    def __init__(self, module: nn.Module, slots: list[Slot]) -> None:
        self._slots = slots
        self._handle = module.register_forward_pre_hook(self.check)

    @_disable_dynamo
    def check(self, module: nn.Module, inputs: Any) -> None:
        self._slots = [slot for slot in self._slots if is_unwritten(slot.tensor)]
        if self._slots:
            raise refusal(self._slots, "Load a checkpoint first, or write it in `initialize`.")
        self._handle.remove()
