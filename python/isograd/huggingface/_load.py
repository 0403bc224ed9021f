"""Lets transformers build a pretrained model, and leaves the parameters' values in the files.

transformers finds the files, renames and ties the weights, and initialises what the files lack, as
it always does. But it is handed stand-ins for the files' tensors, which read nothing.
"""

import functools
import os
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel

from isograd import _C, _pretrained
from isograd._stored import Source, StoredParameter

aten = torch.ops.aten

_STOCK = "Load it with transformers' own from_pretrained, which isograd's classes take too."
#: The keywords with which transformers would place, split or supply the weights itself.
_REFUSED = ("device_map", "distributed_config", "gguf_file", "state_dict", "tp_plan", "tp_size")
_COMPARED_AT_ONCE = 1 << 20


def from_pretrained(
    name_or_folder: str | os.PathLike[str], model_class: Any = AutoModelForCausalLM, **kwargs: Any
) -> Any:
    """Local. The model of `model_class.from_pretrained`, with its parameters on the meta device.

    Each parameter remembers its place in the files, and the wrapper or pipeline that takes the
    model reads only this rank's part. Buffers have their real values, and so have the parameters
    that the files lack, such as those of a new head. Other keywords go to transformers.
    """
    for keyword in _REFUSED:
        if kwargs.get(keyword) is not None:
            raise _C.UsageError(
                f"isograd's from_pretrained does not take {keyword}, because the wrapper or "
                "pipeline reads and places the weights. Leave it out."
            )
    loader = _Loader()
    with mock.patch.object(PreTrainedModel, "_load_pretrained_model", staticmethod(loader.load)):
        try:
            result = model_class.from_pretrained(name_or_folder, **kwargs)
        finally:
            # transformers logs an error in a conversion, and raises a vaguer one later.
            if loader.refusal is not None:
                raise loader.refusal
    model = result[0] if kwargs.get("output_loading_info") else result
    _replace_stand_ins(model)
    model.resize_token_embeddings = functools.partial(_resize_token_embeddings, model)
    return result


class _Loader:
    """Takes the place of the step in which transformers reads the files."""

    def __init__(self) -> None:
        self._stock_load = PreTrainedModel._load_pretrained_model
        self.refusal: _C.UsageError | None = None

    def load(
        self,
        model: PreTrainedModel,
        state_dict: dict[str, Any] | None,
        checkpoint_files: list[str] | None,
        load_config: Any,
        expected_keys: list[str] | None = None,
    ) -> Any:
        if load_config.hf_quantizer is not None:
            raise _C.UsageError(f"This {type(model).__name__} is quantised. {_STOCK}")
        stand_ins = {}
        for path in map(os.fspath, checkpoint_files or ()):
            if not path.endswith(".safetensors"):
                raise _C.UsageError(f"{path} is not a safetensors file. {_STOCK}")
            reader = _C.SafetensorsReader(path)
            for key, (dtype, shape) in reader.tensors().items():
                stand_ins[key] = _StandIn(Source(reader, key, torch.Size(shape), (dtype,)), self)
        state = stand_ins if state_dict is None else state_dict
        return self._stock_load(model, state, checkpoint_files, load_config, expected_keys)

    def refuse(self, source: Source, operation: object) -> _C.UsageError:
        self.refusal = self.refusal or _C.UsageError(
            f"transformers changes '{source.key}' as it loads this model ({operation}), so a rank "
            f"cannot read just a part of it. {_STOCK} To convert the files once, then call its "
            "save_pretrained with save_original_format=False."
        )
        return self.refusal


class _StandIn(Tensor):
    """Looks like a file's tensor on the CPU. It can only be converted, and compared."""

    source: Source
    loader: _Loader

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, source: Source, loader: _Loader) -> "_StandIn":
        dtype, cpu = source.dtypes[-1], torch.device("cpu")
        self: _StandIn = Tensor._make_wrapper_subclass(cls, source.shape, dtype=dtype, device=cpu)
        self.source, self.loader = source, loader
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        self, *others = (leaf for leaf in leaves if isinstance(leaf, cls))
        source = self.source
        if func is aten.equal.default and others:
            return _are_equal(source, others[0].source)
        if func is aten._to_copy.default:
            return cls(source.to(kwargs.get("dtype") or self.dtype), self.loader)
        # Tying a head pads its bias to the size of the vocabulary, which it has already.
        pads_nothing = func is aten.constant_pad_nd.default and not any(args[1])
        if func in (aten.alias.default, aten.detach.default, aten.clone.default) or pads_nothing:
            return cls(source, self.loader)
        raise self.loader.refuse(source, func)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, _StandIn) or value.source != self.source:
            raise self.loader.refuse(self.source, "it assigns other data")


def _are_equal(first: Source, second: Source) -> bool:
    """transformers ties two weights that are both in the files only if they are equal."""
    return first.shape == second.shape and all(
        torch.equal(*(each.read_range(begin, _COMPARED_AT_ONCE) for each in (first, second)))
        for begin in range(0, first.shape.numel(), _COMPARED_AT_ONCE)
    )


def _replace_stand_ins(model: nn.Module) -> None:
    replacements: dict[Tensor, Any] = {}
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            for name, tensor in table.items():
                if isinstance(tensor, _StandIn):
                    if tensor not in replacements:
                        replacements[tensor] = _replacement(tensor, table is module._parameters)
                    table[name] = replacements[tensor]


def _replacement(stand_in: _StandIn, is_parameter: bool) -> Tensor:
    source = stand_in.source
    if is_parameter:
        tensor: Tensor = StoredParameter.of(source, stand_in.requires_grad)
    else:
        tensor = source.read_range(0, stand_in.numel()).view(source.shape)
    # transformers reads this to see that it need not initialise the tensor.
    vars(tensor)["_is_hf_initialized"] = True
    return tensor


def _resize_token_embeddings(model: Any, *args: Any, **kwargs: Any) -> Any:
    """The model's own method, after reading the embeddings and the head, which it copies."""
    tables = {model.get_input_embeddings(), model.get_output_embeddings()} - {None}
    if model.config.is_encoder_decoder:
        tables |= {
            each.get_input_embeddings() for each in (model.get_encoder(), model.get_decoder())
        }
    _pretrained.fill_some(model, tables)
    return type(model).resize_token_embeddings(model, *args, **kwargs)
