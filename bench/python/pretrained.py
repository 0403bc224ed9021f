"""Loads a Hugging Face model for sharded training, with isograd or with FSDP2.

Both keep float32 weights and reduce in float32, shard the same modules, read only each rank's part
of the files, and use activation checkpointing and fused AdamW.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import accelerate
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from sharders import ADAMW, Sharded
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers.utils.hub import cached_file

import isograd

TOKENS = 128
#: Without AVX-512, torch emulates bfloat16, and a step would time little else.
PRECISION = torch.bfloat16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else torch.float32

_POLICY: Mapping[str, Any] = {"param_dtype": PRECISION, "reduce_dtype": torch.float32}

transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]


def folder_of(name: str) -> Path:
    """Collective. Downloads the model, so that no measurement includes that."""
    folder: list[Any] = [None]
    if dist.get_rank() == 0:
        for file in ("config.json", "model.safetensors"):
            folder[0] = Path(str(cached_file(name, file))).parent
    dist.broadcast_object_list(folder)
    return Path(folder[0])


def with_isograd(folder: Path, group: dist.ProcessGroup | None) -> Sharded:
    model = isograd.huggingface.from_pretrained(folder, dtype=torch.float32)
    model.train().activation_checkpointing_enable()
    optimizer = isograd.ShardedOptimizer(model.parameters(), torch.optim.AdamW, **ADAMW)
    return isograd.ShardedDataParallel(model, optimizer, "auto", **_POLICY), optimizer


def with_fsdp2(folder: Path, group: dist.ProcessGroup) -> Sharded:
    config = transformers.AutoConfig.from_pretrained(folder)
    model: Any = transformers.AutoModelForCausalLM
    with accelerate.init_empty_weights():
        model = model.from_config(config, dtype=torch.float32)
    model.tie_weights()
    model.train().activation_checkpointing_enable()
    mesh = DeviceMesh.from_group(group, "cpu")
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(**_POLICY))
    buffers = dict(model.named_buffers())
    model.to_empty(device="cpu")
    for name, buffer in model.named_buffers():
        buffer.copy_(buffers[name])
    state = {name: parameter.detach() for name, parameter in model.named_parameters()}
    reader = dcp.HuggingFaceStorageReader(str(folder))  # type: ignore[attr-defined]
    dcp.load(state, storage_reader=reader, process_group=group)  # type: ignore[attr-defined]
    return model, torch.optim.AdamW(model.parameters(), **ADAMW)


LOADERS: Mapping[str, Callable[..., Sharded]] = {"isograd": with_isograd, "FSDP2": with_fsdp2}


def loss_of(model: nn.Module) -> torch.Tensor:
    generator = torch.Generator().manual_seed(dist.get_rank())
    tokens = torch.randint(1000, (1, TOKENS), generator=generator)
    loss: torch.Tensor = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    return loss
