"""Sets up a sharding level for the Trainer, Accelerate and Lightning. It imports none of them."""

import contextlib
import inspect
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from isograd import _C, _pretrained
from isograd._blocks import repeated_blocks
from isograd._data_parallel import DistributedDataParallel
from isograd._managed_wrapper import ManagedDataParallel
from isograd._sharded_data_parallel import ShardedDataParallel
from isograd._sharded_optimizer import ShardedOptimizer

#: The folder, inside a framework's checkpoint, that holds a checkpoint of isograd's.
CHECKPOINT = "isograd"

#: The options of torch's wrapper that mean nothing once gradients are sharded.
_NEEDLESS_OPTIONS = (
    "batched_grad_copy",
    "check_reduction",
    "dim",
    "find_unused_parameters",
    "gradient_as_bucket_view",
    "skip_all_reduce_unused_params",
    "static_graph",
)


def checked_level(sharding: object) -> int:
    if type(sharding) is not int or not 0 <= sharding <= 3:
        raise _C.UsageError(f"sharding must be 0, 1, 2 or 3, but is {sharding!r}.")
    return sharding


def has_meta_parameters(model: nn.Module) -> bool:
    return any(parameter.is_meta for parameter in model.parameters())


def has_sharded_parameters(model: nn.Module) -> bool:
    return any(map(_C.is_sharded_param, model.parameters()))


def place(model: nn.Module, device: torch.device, level: int) -> None:
    """Local. Moves the model, but at levels 2 and 3 leaves meta parameters to the wrapper."""
    device = _without_cpu_index(device)
    if level < 2:
        _pretrained.fill(model, device)
        for name, parameter in model.named_parameters():
            if parameter.is_meta:
                raise _C.UsageError(
                    f"'{name}' is on the meta device, and has no values to read. Load the model "
                    "with isograd.huggingface.from_pretrained, build it on a real device, or use "
                    "sharding=2 or 3, which initialise it."
                )
    if not has_meta_parameters(model) and not has_sharded_parameters(model):
        model.to(device)
        return
    for tensor in chain(model.parameters(), model.buffers()):
        if not tensor.is_meta and tensor.device != device:
            tensor.data = tensor.data.to(device)
    # Such a module may keep other tensors, as a metric does.
    for module in model.modules():
        if next(chain(module.parameters(), module.buffers()), None) is None:
            module.to(device)


def _without_cpu_index(device: torch.device) -> torch.device:
    """Accelerate calls the CPU "cpu:0", which is not equal to any tensor's device."""
    return torch.device("cpu") if device.type == "cpu" else device


def wrap(
    model: nn.Module,
    optimizers: Iterable[Optimizer],
    level: int,
    device: torch.device,
    options: Mapping[str, Any],
) -> DistributedDataParallel:
    """Collective. `options` are those that the framework would give to torch's wrapper."""
    if level < 3 and has_sharded_parameters(model):
        raise _C.UsageError(
            f"The model's parameters are sharded already, so sharding={level} cannot take it. Use "
            "sharding=3, or load the model again."
        )
    if level < 2:
        wrapper = DistributedDataParallel(model, **options)
    else:
        options = {"device": _without_cpu_index(device), **sharded_options(options)}
        own = optimizers_of(model, optimizers)
        wrapper = ManagedDataParallel(model, own, "auto" if level == 3 else (), **options)
    if device.type != "cpu":
        # The frameworks count on the wrapper to move its inputs.
        wrapper.device_ids = [wrapper.device.index]
    return wrapper


def sharded_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the wrapper's options that levels 2 and 3 need. Refuses any that they lack."""
    known = inspect.signature(ShardedDataParallel).parameters
    for name in options:
        if name not in known and name not in _NEEDLESS_OPTIONS:
            raise _C.UsageError(
                f"sharding=2 and 3 do not take the option {name}. Leave it out, or use sharding=1."
            )
    return {name: value for name, value in options.items() if name in known}


def optimizers_of(model: nn.Module, optimizers: Iterable[Optimizer]) -> list[ShardedOptimizer]:
    """The sharded ones among `optimizers` that have any of the model's parameters."""
    parameters = set(model.parameters())
    sharded = (each for each in optimizers if isinstance(each, ShardedOptimizer))
    return [each for each in sharded if not parameters.isdisjoint(each._parameters())]


def shard_optimizer(optimizer: Optimizer, level: int) -> None:
    """Collective. Above level 0, turns an ordinary optimizer into a `ShardedOptimizer`.

    It does so in place, so that the schedulers and whatever else holds the optimizer stay valid.
    """
    if isinstance(optimizer, ShardedOptimizer):
        if level == 0:
            raise _C.UsageError("A ShardedOptimizer needs sharding=1, 2 or 3, but sharding is 0.")
        # Lightning refuses to clip for an optimizer that unscales its own gradients.
        vars(optimizer).setdefault("_step_supports_amp_scaling", False)
    elif level > 0 and optimizer.param_groups:
        kind, attributes = type(optimizer), dict(vars(optimizer))
        try:
            _convert(optimizer)
        except BaseException:
            optimizer.__class__, optimizer.__dict__ = kind, attributes
            raise


def _convert(optimizer: Any) -> None:
    kind, old, groups = type(optimizer), vars(optimizer), optimizer.param_groups
    arguments = _arguments_of(optimizer)
    unscales = getattr(optimizer, "_step_supports_amp_scaling", False)
    has_state = optimizer.state and not any(parameter.is_meta for parameter in optimizer.state)
    state = optimizer.state_dict() if has_state else None
    optimizer.__class__, optimizer.__dict__ = ShardedOptimizer, {}
    # A warm-up starts at 0, at which the constructor's trial could not see the class at work.
    scheduled = [(group, group["lr"]) for group in groups if "initial_lr" in group]
    try:
        for group, _ in scheduled:
            group["lr"] = group["initial_lr"]
        ShardedOptimizer.__init__(optimizer, groups, kind, **arguments)
        if len(scheduled) == len(groups):
            # Schedulers warn unless one of them has marked `step`, as this one does.
            torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
    finally:
        for group, rate in scheduled:
            group["lr"] = rate
    if state is not None:
        optimizer.load_state_dict(state)
    vars(optimizer).update({name: old[name] for name in old if name.startswith("_optimizer_")})
    optimizer._opt_called = old.get("_opt_called", False)
    # This decides whether a GradScaler calls `step` after an overflow, which the frameworks watch.
    optimizer._step_supports_amp_scaling = unscales


def _arguments_of(optimizer: Optimizer) -> dict[str, Any]:
    """The arguments with which the optimizer was made, from its defaults and attributes."""
    kind = type(optimizer)
    kept = {name.lstrip("_"): value for name, value in vars(optimizer).items()} | optimizer.defaults
    arguments = {}
    for base in kind.__mro__[: kind.__mro__.index(Optimizer)]:
        if "__init__" not in vars(base):
            continue
        parameters = list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
        for each in parameters[1:]:
            if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
                continue
            if each.name not in kept:
                raise _C.UsageError(
                    f"{kind.__name__} does not keep its argument '{each.name}', so it cannot be "
                    f"made again for a rank's shard. Make it with isograd.ShardedOptimizer(params, "
                    f"{kind.__name__}, ...) instead."
                )
            arguments[each.name] = kept[each.name]
        # Only **kwargs lead to the arguments of a base class.
        if not any(each.kind is each.VAR_KEYWORD for each in parameters):
            break
    return arguments


def gather_state_dict(model: nn.Module, device: str) -> dict[str, Any]:
    """Collective. A `state_dict` whose tensors go to `device` as soon as their unit is gathered.

    A rank that does not need the values passes "meta".
    """

    def move(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
        entries = {n: v for n, v in state.items() if n.startswith(prefix) and isinstance(v, Tensor)}
        # Tied weights stay tied, so that they are saved once.
        moved: dict[object, Tensor] = {}
        for name, value in entries.items():
            if value.device.type != device and value.layout == torch.strided:
                key = value.data_ptr(), value.dtype, value.shape, value.stride()
                if key not in moved:
                    moved[key] = value.to(device)
                state[name] = moved[key]

    with contextlib.ExitStack() as hooks:
        for unit in [*repeated_blocks(model), model]:
            hooks.enter_context(unit.register_state_dict_post_hook(move))  # type: ignore[no-untyped-call]
        return model.state_dict()
