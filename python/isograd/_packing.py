"""Turns a pipeline's batches and messages into lists of tensors, and back."""

import io
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from isograd._outputs import replace_in

Tensors = list[torch.Tensor | None]


@dataclass(frozen=True, eq=False)
class Whole:
    """A part of a pipeline's batch that is not split, such as a mask that all rows share.

    In every micro-batch, the model or the loss function gets all of `value` in its place.
    """

    value: Any


class Tree:
    """The tensors in a value, and a way to make a value like it from other tensors."""

    def __init__(self, value: Any) -> None:
        self._value = value
        self.tensors: Tensors = []
        #: The indices of the tensors that are inside a `Whole`.
        self.whole: set[int] = set()
        replace_in(value, _is_tensor_or_whole, self._collect)

    def _collect(self, part: torch.Tensor | Whole) -> Any:
        if isinstance(part, Whole):
            first = len(self.tensors)
            replace_in(part.value, _is_tensor_or_whole, self._collect)
            self.whole.update(range(first, len(self.tensors)))
        else:
            self.tensors.append(part)
        return part

    def filled(self, tensors: Sequence[torch.Tensor | None]) -> Any:
        return _fill(self._value, iter(tensors))


def _is_tensor_or_whole(value: object) -> bool:
    return isinstance(value, torch.Tensor | Whole)


def _fill(value: Any, tensors: Iterator[torch.Tensor | None]) -> Any:
    return replace_in(
        value,
        _is_tensor_or_whole,
        lambda part: _fill(part.value, tensors) if isinstance(part, Whole) else next(tensors),
    )


def pack(value: Any) -> Tensors:
    """A lone tensor is sent as it is, and any other value as its tensors and the pickled rest.

    A final None keeps a value with no tensors from looking like a lone tensor.
    """
    if isinstance(value, torch.Tensor):
        return [_awaited(value)]
    rest = io.BytesIO()
    pickler = _Pickler(rest)
    pickler.dump(value)
    tensors = map(_awaited, pickler.tensors)
    return [*tensors, torch.frombuffer(bytearray(rest.getvalue()), dtype=torch.uint8), None]


def _is_pending(tensor: torch.Tensor) -> bool:
    """A layer of torch's `parallelize_module` may return a wrapper of a collective's result."""
    return type(tensor).__name__ == "AsyncCollectiveTensor"


def _awaited(tensor: torch.Tensor) -> torch.Tensor:
    # The copy waits for the result, and unlike `wait` it keeps the graph.
    return tensor.clone() if _is_pending(tensor) else tensor


def unpack(tensors: Tensors) -> Any:
    if len(tensors) == 1:
        return tensors[0]
    rest = tensors[-2]
    assert rest is not None
    return _Unpickler(io.BytesIO(bytes(rest.tolist())), tensors).load()


class _Pickler(pickle.Pickler):
    """Writes an index into `tensors` for each tensor that it meets, in whatever object."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[torch.Tensor] = []
        self._indices: dict[int, int] = {}

    def persistent_id(self, obj: Any) -> int | None:
        if not isinstance(obj, torch.Tensor):
            return None
        if not (obj.requires_grad or _is_plain(obj) or _is_pending(obj)):
            return None
        if id(obj) not in self._indices:
            self._indices[id(obj)] = len(self.tensors)
            self.tensors.append(obj)
        return self._indices[id(obj)]

    def reducer_override(self, obj: Any) -> Any:
        """Sends a dense subclass's values as a tensor, so that they reach the stage's device."""
        if not (isinstance(obj, torch.Tensor) and _is_dense(obj)):
            return NotImplemented
        if type(obj).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return NotImplemented
        return _subclass_of, (obj.as_subclass(torch.Tensor), type(obj), vars(obj))


def _subclass_of(values: torch.Tensor, kind: type, attributes: dict[str, Any]) -> torch.Tensor:
    tensor: torch.Tensor = values.as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether the values say all about it. Pickle keeps the class and the layout of any other."""
    return _is_dense(tensor) and type(tensor) in (torch.Tensor, torch.nn.Parameter)


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, tensors: Tensors) -> None:
        super().__init__(file)
        self._tensors = tensors

    def persistent_load(self, pid: Any) -> Any:
        return self._tensors[pid]
