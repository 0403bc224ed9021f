"""The classes that `tensor_parallel` gives to the modules that it splits, and its hooks."""

import functools
import sys
import weakref
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.nn.modules.module import register_module_module_registration_hook

from isograd import _C
from isograd._outputs import tensors_in
from isograd._slices import own_slice, refuse_pickling, write_whole
from isograd._tensor_plan import Style


class _SharedByCopies:
    """For an object with no state of its own, which belongs to this job."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self

    def __reduce__(self) -> NoReturn:
        refuse_pickling()


@dataclass(frozen=True)
class Split(_SharedByCopies):
    """The `Division` of a layer's weight."""

    layer: _C.SplitLayer
    dim: int = 0
    style: Style = Style.COLUMNS
    #: The group's ranks, as torch numbers them.
    ranks: frozenset[int] = frozenset()

    @property
    def full_size(self) -> int:
        return self.layer.features

    def describe(self, parameter: Tensor) -> _C.Layout:
        return self.layer.describe(parameter, self.dim)

    def slice(self, whole: Tensor) -> Tensor:
        return self.layer.slice(whole, self.dim)

    def gather(self, own: Tensor) -> Tensor:
        return self.layer.gather(own, self.dim)


class SplitLinear(nn.Linear):
    _isograd_split: Split

    @_disable_dynamo
    def forward(self, input: Tensor) -> Tensor:
        split = self._isograd_split
        layer, style = split.layer, split.style
        weight = own_slice(self, "weight", layer.name)
        if split.dim == 1:
            return layer.row_linear(input, weight, self.bias, style is Style.ROWS_OF_WHOLE_INPUT)
        gathers = style is Style.COLUMNS_GATHERED
        return layer.column_linear(input, weight, self.bias, gathers, self.training)

    def reset_parameters(self) -> None:
        _copy_slices(self, nn.Linear(self.in_features, self.out_features, self.bias is not None))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._isograd_split.style.value}"


class SplitEmbedding(nn.Embedding):
    _isograd_split: Split

    @_disable_dynamo
    def forward(self, input: Tensor) -> Tensor:
        layer = self._isograd_split.layer
        weight = own_slice(self, "weight", layer.name)
        embed = layer.embed_rows if self._isograd_split.dim == 0 else layer.embed_columns
        return embed(input, weight, self.padding_idx)

    def reset_parameters(self) -> None:
        _copy_slices(self, nn.Embedding(self.num_embeddings, self.embedding_dim, self.padding_idx))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._isograd_split.style.value}"


def _copy_slices(module: nn.Module, whole: nn.Module) -> None:
    for name, values in whole.named_parameters():
        write_whole(module.get_parameter(name), values)


def convert(module: nn.Module, split: Split) -> None:
    """Has a linear layer or an embedding compute with its slices."""
    _refuse_adapters()
    vars(module)["_isograd_split"] = split
    kind: type = type(module)
    module.__class__ = _split_class(kind)


@functools.cache
def _split_class(kind: type) -> type:
    """A subclass's own `forward` then finds ours through `super()`."""
    ours = SplitLinear if issubclass(kind, nn.Linear) else SplitEmbedding
    return ours if kind is ours.__base__ else type(f"Split{kind.__name__}", (kind, ours), {})


@functools.cache
def _refuse_adapters() -> None:
    """An adapter such as LoRA's would work on a slice as if it were whole."""

    def check(parent: nn.Module, name: str, new: nn.Module | None) -> None:
        old = vars(parent).get("_modules", {}).get(name)
        if isinstance(old, SplitLinear | SplitEmbedding) and isinstance(new, nn.Module):
            added = set(new.parameters()) - set(old.parameters())
            if added and old in set(new.modules()):
                raise _C.UsageError(
                    f"{old._isograd_split.layer.name} is split, so a {type(new).__name__} cannot "
                    "add parameters to it. Use adapters without tensor_parallel, with sharding."
                )

    register_module_module_registration_hook(check)


class ModelStart(_SharedByCopies):
    """The hooks around the forward of a whole model, and of its copies."""

    def __init__(self, group: _C.TensorGroup) -> None:
        self._group, self._aborts = group, group.aborts
        self._has_checked_buffers = False

    @_disable_dynamo
    def __call__(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        given = [
            each
            for each in (*args, *kwargs.values())
            if isinstance(each, Tensor | dict | list | tuple)
        ]
        first = next(model.parameters(), None)
        device = torch.device("cpu") if first is None else first.device
        self._group.begin_forward(list(tensors_in(given)), device, model.training)
        if not self._has_checked_buffers:
            for name, buffer in model.named_buffers():
                self._group.check_buffer(name, buffer)
            self._has_checked_buffers = True
        if self._aborts != self._group.aborts:
            self._aborts = self._group.aborts
            self._group.share_buffers(list(model.buffers()))

    @_disable_dynamo
    def after_forward(self, model: nn.Module, args: Any, output: Any) -> None:
        """Runs even after an exception, with no `output`, and then tells the other ranks of it."""
        error = sys.exc_info()[1]
        is_new = isinstance(error, Exception) and not isinstance(error, _C.StepAbortedError)
        if output is None and is_new and torch.is_grad_enabled():
            self._group.abort_forward(list(model.parameters()))

    @staticmethod
    def remove_from(model: nn.Module) -> None:
        """For a pipeline, which does the same for each of its calls."""
        for key, hook in list(model._forward_pre_hooks.items()):
            if isinstance(hook, ModelStart):
                del model._forward_pre_hooks[key]
        for key, hook in list(model._forward_hooks.items()):
            if isinstance(getattr(hook, "__self__", None), ModelStart):
                del model._forward_hooks[key]


class SharedRotaryKey(_SharedByCopies):
    """In latent attention, all heads use the last `width` outputs of one whole projection."""

    def __init__(self, layer: _C.SplitLayer, width: int) -> None:
        self._layer, self._width = layer, width

    @_disable_dynamo
    def __call__(self, module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        latent, key = output[..., : -self._width], output[..., -self._width :]
        return torch.cat([latent, self._layer.share(key)], -1)


class PartialGradients:
    """For a module that all ranks have, and of whose gradients each computes a part.

    Each call uses its parameters through a node that sums that call's term, and no earlier one.
    """

    def __init__(self, layer: _C.SplitLayer) -> None:
        self._split = Split(layer)
        self._plain: list[dict[str, Any]] = []

    @_disable_dynamo
    def begin(self, module: Any, inputs: Any) -> None:
        self._plain.append(dict(module._parameters))
        for name, parameter in self._plain[-1].items():
            if parameter is not None:
                module._parameters[name] = self._split.layer.share_weight(parameter)

    @_disable_dynamo
    def end(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if self._plain:
            module._parameters.update(self._plain.pop())


def watch_gradient(parameter: Tensor, check: _C.WeightCheck) -> None:
    """Hooks a frozen parameter too, which may be trained later."""
    weak = weakref.ref(parameter)

    def hook(gradient: Tensor | None) -> None:
        alive = weak()
        if gradient is not None and alive is not None and not check.see(alive, gradient):
            handle.remove()

    trains = parameter.requires_grad
    handle = parameter.requires_grad_().register_hook(  # type: ignore[no-untyped-call]
        torch.utils.hooks.unserializable_hook(hook)  # type: ignore[no-untyped-call]
    )
    parameter.requires_grad_(trains)
