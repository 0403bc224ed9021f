"""The ways to split the gpt workload's layers that the benchmarks compare."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, parallel
from workloads import SplittableGpt

import isograd

_BLOCKS = {
    "layers.*.attention_in.1": "colwise",
    "layers.*.attention_out": "rowwise",
    "layers.*.mlp.1": "colwise",
    "layers.*.mlp.3": "rowwise",
}
#: The plans for the tied embedding and head, by the words that the report shows.
VOCABULARIES = {
    "split loss": {"words": "embedding_rowwise", "head": "colwise"},
    "gathered logits": {"words": "embedding_rowwise", "head": "colwise_gather_output"},
    "whole vocabulary": {},
}
_TORCH_STYLES: Mapping[str, Callable[[], parallel.ParallelStyle]] = {
    "colwise": parallel.ColwiseParallel,
    "colwise_gather_output": partial(parallel.ColwiseParallel, output_layouts=Replicate()),
    "rowwise": parallel.RowwiseParallel,
    "embedding_rowwise": partial(parallel.RowwiseParallel, input_layouts=Replicate()),
}


@dataclass(frozen=True)
class Loss:
    function: Callable[..., torch.Tensor] = nn.functional.cross_entropy
    #: What the function and its backward pass must run in.
    context: Callable[[], Any] = contextlib.nullcontext


#: Splits a model in place, and returns the loss that fits its logits.
Splitter = Callable[[SplittableGpt], Loss]


def unsplit(model: SplittableGpt) -> Loss:
    return Loss()


def with_isograd(model: SplittableGpt, vocabulary: str) -> Loss:
    isograd.tensor_parallel(model, _BLOCKS | VOCABULARIES[vocabulary])
    return Loss(isograd.vocab_parallel_cross_entropy) if vocabulary == "split loss" else Loss()


def with_dtensor(model: SplittableGpt, vocabulary: str, group: dist.ProcessGroup) -> Loss:
    names = _BLOCKS | VOCABULARIES[vocabulary]
    plan = {pattern: _TORCH_STYLES[name]() for pattern, name in names.items()}
    if vocabulary == "split loss":
        plan["head"] = parallel.ColwiseParallel(use_local_output=False)
    parallel.parallelize_module(model, DeviceMesh.from_group(group, "cpu"), plan)
    model.head.weight = model.words.weight  # Each of them has got a new parameter.
    return Loss(context=parallel.loss_parallel) if vocabulary == "split loss" else Loss()
