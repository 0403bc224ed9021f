"""Writes a model, however it is laid out, as a folder that transformers or PEFT opens.

This file decides what the folder holds. The C++ core moves the weights, and publishes the folder.
"""

import copy
import dataclasses
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.dynamic_module_utils import custom_object_save

from isograd import _C
from isograd._checkpoint import Model, _comm, _executor, _ModelState, _parts_of, _unwrapped
from isograd._pipeline import Pipeline

_MAX_SHARD_BYTES = 5 * 10**9
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_ADAPTER_CONFIG = "adapter_config.json"


@dataclasses.dataclass
class _Contents:
    """What one folder gets."""

    #: By the name to write: the name in the model, and the dtype to convert to or "".
    tensors: dict[str, tuple[str, str]] = dataclasses.field(default_factory=dict)
    #: The tensors that `tensors` names and the model lacks, because PEFT computes them.
    computed: dict[str, torch.Tensor] = dataclasses.field(default_factory=dict)
    #: The small files, by name. The folder does not open without the one named `config`.
    files: dict[str, bytes] = dataclasses.field(default_factory=dict)
    config: str = "config.json"
    #: How the names of the weights' files begin.
    stem: str = "model"
    max_shard_bytes: int = sys.maxsize
    subfolder: str = ""
    #: Why this rank cannot save. All ranks then raise it.
    failure: str | None = None


def save_pretrained(
    model: Model, folder: str | os.PathLike[str], *, dtype: torch.dtype | None = None
) -> None:
    """Writes a folder that transformers' `from_pretrained` opens, or for a PEFT model its adapter.

    Collective, as `isograd.save` is. `model` may be wrapped, sharded, a `Pipeline` or an
    `ElasticTrainer`, and no rank gathers its weights. `dtype` converts the floating-point tensors.
    A model that `folder` holds already is replaced atomically, and its other files stay.
    """
    publish(model, folder, dtype=dtype)


def publish(
    holder: Model,
    folder: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    max_shard_bytes: int = _MAX_SHARD_BYTES,
) -> None:
    """As `save_pretrained`, with a choice of the shards' size.

    Others may write files of their own to `folder` before, during and after the call.
    """
    model, keeper = _parts_of(holder)
    entries = _ModelState(model).entries
    ranks = _comm(model, None), _executor(model), keeper
    try:
        folders = _plan(model, Path(folder), dtype, max_shard_bytes)
    except _C.UsageError as error:
        folders = [_Contents(failure=str(error))]
    except Exception as error:
        # The other ranks would wait for this one, so they are told too.
        cause = f"{type(error).__name__}: {error}"
        folders = [_Contents(failure=f"The model could not be prepared for saving. {cause}")]
    for contents in folders:
        path = os.fspath(Path(folder, contents.subfolder) if contents.subfolder else folder)
        _C.save_model_folder(path, entries | contents.computed, ranks, contents)


def _plan(
    model: nn.Module, folder: Path, dtype: torch.dtype | None, max_shard_bytes: int
) -> list[_Contents]:
    if dtype is not None and dtype not in _DTYPES:
        raise _C.UsageError(f"dtype must be None or one of {_DTYPES}, but is {dtype!r}.")
    is_pipeline = isinstance(model, Pipeline)
    source = model._unsplit if is_pipeline else model
    whole = _unwrapped(source) if isinstance(source, nn.Module) else source
    adapters = list(_adapters_of(whole, dtype))
    if is_pipeline and any(each.computed for each in adapters):
        raise _C.UsageError(
            "PEFT computes this adapter's tensors from weights that may be on another stage. Save "
            "the pipeline with isograd.save, load that into the unsplit model, and give that here."
        )
    if adapters:
        return adapters

    if not isinstance(whole, PreTrainedModel):
        raise _C.UsageError(
            "save_pretrained needs a model of transformers or PEFT, or a wrapper or Pipeline of "
            f"one, but got a {type(whole).__name__}. Use isograd.save and `isograd export`."
        )
    if (folder / _ADAPTER_CONFIG).expanduser().exists():
        raise _C.UsageError(
            f"{folder} holds an adapter, which transformers would apply on top of this model. "
            f"Choose another folder, or remove its {_ADAPTER_CONFIG}."
        )
    tensors = _tensors_of(whole, dtype)
    files = _written_by(lambda scratch: _save_configs(whole, dtype, scratch))
    return [_Contents(tensors, files=files, max_shard_bytes=max_shard_bytes)]


def _tensors_of(model: Any, dtype: torch.dtype | None) -> dict[str, tuple[str, str]]:
    if getattr(model, "hf_quantizer", None) is not None:
        raise _C.UsageError("The model is quantized. Use its own save_pretrained.")
    entries = _ModelState(model).entries
    layer = next((name for name in entries if ".base_layer." in name), None)
    if layer is not None and hasattr(model, "peft_config"):
        raise _C.UsageError(
            f"The model has PEFT's layers, as in '{layer}'. Give the PeftModel to save the "
            "adapter, or the result of its merge_and_unload() to save the whole model."
        )
    ignored = set(model._keys_to_ignore_on_save or ())
    kept = {name: value for name, value in entries.items() if name not in ignored}
    # transformers ties only what the model declares, so any other tie needs a copy for each name.
    for name, source in model.get_expanded_tied_weights_keys(all_submodels=True).items():
        if name in kept and kept[name] is kept.get(source):
            del kept[name]

    # Some models need more precision in a few modules, such as T5 in float16.
    exceptions = {} if dtype is None else model._get_dtype_plan(dtype)

    def dtype_of(name: str) -> str:
        matches = (
            to for glob, to in exceptions.items() if re.search(glob.replace("*", ".*"), name)
        )
        return _name_of(next(matches, dtype))

    return {written: (name, dtype_of(name)) for written, name in _file_names(model, kept).items()}


def _file_names(model: Any, entries: Mapping[str, object]) -> dict[str, str]:
    """The names of `entries`, by the names to write.

    transformers renames some architectures' tensors on loading, and reshapes others. The names of
    the published weights are restored if that takes no reshaping, since other programs expect them.
    """
    stand_ins = {
        name: torch.empty(getattr(value, "shape", ()), device="meta")
        for name, value in entries.items()
    }
    names = {id(tensor): name for name, tensor in stand_ins.items()}
    reverted = revert_weight_conversion(model, dict(stand_ins))
    published = {written: names.get(id(tensor), "") for written, tensor in reverted.items()}
    own = {name: name for name in entries}
    for choice in (published, own):
        if sorted(choice.values()) == sorted(own) and _load_unchanged(model, choice, stand_ins):
            return choice
    raise _C.UsageError(
        f"transformers stores the weights of a {type(model).__name__} in another form than the "
        "model has. Load a checkpoint of isograd.save into a plain model, and use its own "
        "save_pretrained."
    )


def _load_unchanged(model: Any, names: Mapping[str, str], state: dict[str, Any]) -> bool:
    """Whether transformers would put each tensor of a file, as it is, where `names` says."""
    conversions = get_model_conversion_mapping(model)
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    for written, name in names.items():
        found, converter = rename_source_key(
            written, renamings, converters, model.base_model_prefix, state
        )
        if found not in state and written in state:
            found, converter = written, None
        if found != name or converter is not None:
            return False
    return True


def _save_configs(model: Any, dtype: torch.dtype | None, folder: str) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    for each in (config, *(getattr(config, name) for name in config.sub_configs)):
        if each is not None:
            each.dtype = dtype or model.dtype
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def _adapters_of(model: Any, dtype: torch.dtype | None) -> Iterator[_Contents]:
    """The model's adapters, each in the place where the model's own `save_pretrained` puts it."""
    # A model can have an adapter only if PEFT, which is optional, has been imported.
    peft: Any = sys.modules.get("peft")
    if peft is not None and isinstance(model, peft.PeftModel):
        for name in model.peft_config:
            contents = _adapter(peft, model, name, "", dtype)
            yield dataclasses.replace(contents, subfolder="" if name == "default" else name)
    elif peft is not None and getattr(model, "_hf_peft_config_loaded", False):
        name, *others = model.active_adapters()
        if others:
            raise _C.UsageError("The model has several active adapters. Pick one with set_adapter.")
        yield _adapter(peft, model, name, "base_model.model.", dtype)


def _adapter(peft: Any, model: Any, name: str, prefix: str, dtype: torch.dtype | None) -> _Contents:
    """`prefix` turns the model's names into those of a `PeftModel`."""
    contents = _Contents(config=_ADAPTER_CONFIG, stem="adapter_model")
    entries = _ModelState(model).entries
    names = {id(value): key for key, value in entries.items()}
    for key, tensor in peft.get_peft_model_state_dict(model, dict(entries), name).items():
        source = names.get(id(tensor), f"{key} (computed)")
        if source not in entries:
            contents.computed[source] = tensor.detach()
        contents.tensors[prefix + key] = source, _name_of(dtype)

    base = model.get_base_model() if isinstance(model, peft.PeftModel) else model
    config = copy.copy(model.peft_config[name])
    config.inference_mode = True
    config.base_model_name_or_path = (
        config.base_model_name_or_path or getattr(base, "name_or_path", None) or None
    )
    # Without a task, PEFT's auto classes need to be told the base model's class.
    base_class = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    mapping = base_class if config.task_type is None else None
    contents.files = _written_by(lambda to: config.save_pretrained(to, auto_mapping_dict=mapping))
    return contents


def _written_by(write: Callable[[str], object]) -> dict[str, bytes]:
    """The files that `write` puts into an empty folder."""
    with tempfile.TemporaryDirectory() as scratch:
        write(scratch)
        return {file.name: file.read_bytes() for file in Path(scratch).iterdir()}


def _name_of(dtype: torch.dtype | None) -> str:
    return "" if dtype is None else str(dtype).removeprefix("torch.")
