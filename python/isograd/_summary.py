"""The lines of a wrapper's `repr` that say what is sharded, and what stays whole and why."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from isograd import _C

if TYPE_CHECKING:
    from isograd._data_parallel import DistributedDataParallel
    from isograd._sharded_data_parallel import ShardedDataParallel


def of_replicated(wrapper: "DistributedDataParallel") -> str:
    trainable = [each for each in wrapper.module.parameters() if each.requires_grad]
    states = [each for each in trainable if _C.has_sharded_state(each)]
    lines = [_heading(1 if states else 0, wrapper, reduce_dtype=wrapper._reduce_dtype)]
    if states:
        lines.append(f"sharded optimizer state: {_share(states, trainable)}")
    return "\n".join([*lines, "whole: all weights and gradients"])


def of_sharded(wrapper: "ShardedDataParallel") -> str:
    # All names of each parameter, which has several if it is tied.
    names: dict[Tensor, list[str]] = defaultdict(list)
    for name, parameter in wrapper.module.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    units = wrapper._unit_paths
    ignored = {each for each in names if not wrapper.parameters_to_ignore.isdisjoint(names[each])}
    trainable = [each for each in names if each.requires_grad]
    updated = {each for optimizer in wrapper._optimizers for each in optimizer._parameters()}
    gradients = [each for each in trainable if each in updated and each not in ignored]
    weights = [each for each in names if _C.is_sharded_param(each)]

    # The parameters of each kind and reason.
    whole: dict[str, list[Tensor]] = defaultdict(list)
    paths = {path for each in units.values() for path in each}
    for parameter, own_names in names.items():
        if parameter in ignored:
            whole["weights and gradients, ignored"].append(parameter)
            continue
        if units and not _C.is_sharded_param(parameter):
            whole[f"weights, {_why_whole(parameter, own_names, paths)}"].append(parameter)
        if parameter.requires_grad and parameter not in updated:
            whole["gradients, in no optimizer"].append(parameter)

    dtypes = {"param_dtype": wrapper._param_dtype, "reduce_dtype": wrapper._reduce_dtype}
    lines = [
        _heading(3 if units else 2, wrapper, **dtypes),
        f"sharded gradients and optimizer state: {_share(gradients, trainable)}",
        f"sharded weights: {_share(weights, names)}, in {_counted(len(units), 'unit')}"
        if units
        else "whole: all weights, since shard_parameters is empty",
    ]
    for reason, parameters in whole.items():
        more = f" and {len(parameters) - 1} more" if len(parameters) > 1 else ""
        size = _counted(_elements(parameters), "element")
        lines.append(f"whole {reason}: {names[parameters[0]][0]}{more} ({size})")
    return "\n".join(lines)


def _why_whole(parameter: Tensor, names: list[str], unit_paths: Collection[str]) -> str:
    innermost = {next(_units_around(name, unit_paths), None) for name in names}
    if innermost == {None}:
        return "in no unit"
    if hasattr(parameter, "__tensor_flatten__"):
        return "of a tensor subclass"
    return "tied across units" if len(innermost) > 1 else "replaced or added after wrapping"


def _units_around(name: str, unit_paths: Collection[str]) -> Iterator[str]:
    while name:
        name = name.rpartition(".")[0]
        if name in unit_paths:
            yield name


def _heading(level: int, wrapper: "DistributedDataParallel", **dtypes: torch.dtype | None) -> str:
    chosen = "".join(f", {name}={dtype}" for name, dtype in dtypes.items() if dtype is not None)
    if (copies := getattr(wrapper, "_replicate_group", None)) is not None:
        chosen = f", replicated in {_counted(copies.size(), 'group')}{chosen}"
    return f"sharding level {level} on {_counted(wrapper.process_group.size(), 'rank')}{chosen}"


def _share(part: Iterable[Tensor], total: Iterable[Tensor]) -> str:
    return f"{_elements(part):,} of {_counted(_elements(total), 'element')}"


def _elements(parameters: Iterable[Tensor]) -> int:
    return sum(parameter.numel() for parameter in parameters)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
