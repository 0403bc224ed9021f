"""A parameter on the meta device that remembers where its values are in a safetensors file."""

from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from isograd import _C
from isograd._callers import called_by


@dataclass(frozen=True)
class Source:
    """A tensor in a file, and the dtypes to which it has been converted since, in order."""

    reader: "_C.SafetensorsReader"
    key: str
    shape: torch.Size
    dtypes: tuple[torch.dtype, ...]

    def to(self, dtype: torch.dtype) -> "Source":
        return self if dtype == self.dtypes[-1] else replace(self, dtypes=(*self.dtypes, dtype))

    def read(self, begin: int, out: Tensor) -> Tensor:
        """Fills the contiguous `out` with the elements from the flat index `begin`."""
        flat = out.detach().view(-1)
        if len(self.dtypes) > 2:
            # Each conversion rounds, and the reader makes only one.
            earlier = replace(self, dtypes=self.dtypes[:-1])
            flat.copy_(earlier.read(begin, torch.empty_like(flat, dtype=earlier.dtypes[-1])))
        else:
            self.reader.read(self.key, begin, flat)
        return out

    def read_range(self, begin: int, count: int) -> Tensor:
        """At most `count` elements, on the CPU."""
        count = min(count, self.shape.numel() - begin)
        return self.read(begin, torch.empty(count, dtype=self.dtypes[-1], device="cpu"))


class StoredParameter(nn.Parameter):
    """It becomes an ordinary parameter when it gets its values.

    It follows conversions of its dtype. Any other change would be lost, so it is noticed.
    """

    #: None once other data has been assigned.
    source: Source | None

    @classmethod
    def of(cls, source: Source, requires_grad: bool) -> "StoredParameter":
        blank = torch.empty(source.shape, dtype=source.dtypes[-1], device="meta")
        parameter = cls(blank, requires_grad)
        parameter.source = source
        return parameter

    def unchanged_source(self) -> Source | None:
        return self.source if self._version == 0 else None

    def forget(self) -> None:
        """Makes this an ordinary parameter."""
        del self.source
        self.__class__ = nn.Parameter  # type: ignore[assignment]

    @property
    def data(self) -> Tensor:
        # Unlike torch's `data`, this counts edits in the parameter's version.
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if not value.is_meta:
            self.forget()
            give_memory(self, value)
            return
        is_same = value.untyped_storage() is self.untyped_storage()
        is_converted = value.dtype != self.dtype
        same_layout = (value.shape, value.stride()) == (self.shape, self.stride())
        follows = same_layout and is_same != is_converted
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self.source = self.source.to(value.dtype) if self.source and follows else None

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        # PEFT moves a new adapter to its layer's device, and on "meta" it would lose its values.
        # transformers picks kernels for the device in `train()`, and has none for "meta".
        needs_real = called_by("peft") or called_by(
            "transformers.integrations.hub_kernels", depth=3
        )
        return torch.device("cpu" if needs_real else "meta")

    @property
    def is_meta(self) -> bool:  # type: ignore[override]
        # Some initialisers skip a meta tensor, and their edit would go unnoticed.
        if called_by("torch.nn.init"):
            raise _C.UsageError(
                "A parameter from isograd's from_pretrained cannot be initialised before it has "
                "memory. Do that after the model is wrapped, under `gathered` if it is sharded."
            )
        return True

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        try:
            return super().to(*args, **kwargs)
        except NotImplementedError:
            raise _C.UsageError(
                "A model from isograd's from_pretrained has no weights to move until it is "
                "wrapped. Give the device to the wrapper or the pipeline. What needs the weights "
                "earlier, as DoRA does, needs a model from transformers' own from_pretrained."
            ) from None

    def cpu(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.to("cpu")

    def cuda(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.to("cuda")

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = memo[id(self)] = type(self)(torch.empty_like(self), self.requires_grad)
        vars(twin).update(vars(self), source=self.unchanged_source())
        return twin

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise _C.UsageError(
            "A model from isograd's from_pretrained cannot be pickled before it has its weights. "
            "Call from_pretrained on each rank."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StoredParameter({self.detach()!r})"


def give_memory(tensor: Tensor, real: Tensor) -> None:
    """Replaces the contents of a meta tensor in place, because optimizers and modules hold it."""
    # torch.utils.swap_tensors refuses a tensor with weak references, as an RNN's weights have.
    torch._C._swap_tensor_impl(tensor, real.detach().requires_grad_(tensor.requires_grad))
    for hooks in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if getattr(tensor, hooks):
            # The assignment registers them with the new contents.
            setattr(tensor, hooks, getattr(tensor, hooks))
