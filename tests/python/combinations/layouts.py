"""A rank's process groups, and how its model is split among tensor ranks."""

import functools
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import isograd
from combinations import models


class Groups(NamedTuple):
    """None where the phase has no such group."""

    everyone: dist.ProcessGroup
    # For the wrapper or the pipeline.
    data: dist.ProcessGroup
    tensor: dist.ProcessGroup | None
    # The two dimensions of `data` under hybrid sharding.
    shard: dist.ProcessGroup | None
    replicate: dist.ProcessGroup | None


def grid_of(phase):
    """The job's ranks that train, with a row for each tensor group."""
    # Leaving rank 0 out makes the ranks in the groups differ from those in the job.
    return _in_rows(torch.arange(phase.size) + phase.subgroup, phase.ranks, phase.strided)


def _in_rows(ranks, rows, strided):
    return ranks.reshape(-1, rows).t() if strided else ranks.reshape(rows, -1)


def make_groups(phase):
    """Collective over the job."""
    grid = grid_of(phase)
    everyone = _own_of([grid.flatten()]) if phase.subgroup else dist.group.WORLD
    data, tensor = (_own_of(grid.t()), _own_of(grid)) if phase.styles else (everyone, None)
    if not phase.copies:
        return Groups(everyone, data, tensor, None, None)
    hybrids = [_in_rows(column, phase.copies, phase.strided) for column in grid.t()]
    shard = _own_of([row for each in hybrids for row in each])
    replicate = _own_of([column for each in hybrids for column in each.t()])
    return Groups(everyone, data, tensor, shard, replicate)


def _own_of(lines):
    """Makes a group of each line of ranks, and returns the one that has this rank."""
    groups = [dist.new_group(line.tolist()) for line in lines]
    return next((group for group in groups if isinstance(group, dist.ProcessGroup)), None)


def split_tensors(plan, phase, model, group):
    sizes = {path: model.get_submodule(path).weight.numel() for path in phase.styles}
    if phase.dtensors:
        _make_dtensors(plan, phase, model, group)
    else:
        isograd.tensor_parallel(model, phase.styles, group)
    for path, style in phase.styles.items():
        weight = model.get_submodule(path).weight
        local = weight.to_local() if isinstance(weight, DTensor) else weight
        assert (local.numel() == sizes[path]) == style.startswith("replicated"), path


def _make_dtensors(plan, phase, model, group):
    bodies = [each for each in model.modules() if isinstance(each, models.Body)]
    styles = {}
    for path, style in phase.styles.items():
        parent = model.get_submodule(path.rpartition(".")[0])
        # Only a DTensor can tell a row-parallel layer the size of an uneven split.
        is_local = parent not in bodies or parent.kind == "heads"
        styles[path] = {
            "colwise": ColwiseParallel(use_local_output=is_local),
            "rowwise": RowwiseParallel(),
            "colwise_gather_output": ColwiseParallel(output_layouts=Replicate()),
            "rowwise_split_input": RowwiseParallel(input_layouts=Replicate()),
            "embedding_rowwise": RowwiseParallel(input_layouts=Replicate()),
            "embedding_colwise": ColwiseParallel(output_layouts=Replicate()),
            "replicated_with_grad_allreduce": SequenceParallel(
                sequence_dim=2, use_local_output=True
            ),
        }[style]
        if style == "colwise" and hasattr(parent, "num_heads"):
            parent.num_heads //= group.size()
    parallelize_module(model, DeviceMesh.from_group(group, "cpu"), styles)
    models.tie(plan, model)


def loss_function(phase, group):
    """`models.summed_loss`, for the logits that this phase's head gives."""
    if phase.head_style != "colwise":
        return models.summed_loss
    cross_entropy = functools.partial(isograd.vocab_parallel_cross_entropy, process_group=group)
    return functools.partial(models.summed_loss, cross_entropy=cross_entropy)
