"""Keeps torch's own clipping, loss scaling, optimizers and wrapper right on slices.

They would treat a slice as a whole tensor. The hooks here are installed with the first slice, and
act only on slices.
"""

import functools
import inspect
import warnings
import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils import _pytree

from isograd import _C, _loss_scaling
from isograd._groups import group_or_default

if TYPE_CHECKING:
    from isograd._slices import Division

#: The attribute that marks a DTensor which its model no longer has.
REPLACED = "_isograd_replaced"
_DIVISION = "_isograd_division"
_slices: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
#: How many of each optimizer's groups have been checked, and against how many slices.
_checked: weakref.WeakKeyDictionary[Optimizer, tuple[int, int]] = weakref.WeakKeyDictionary()
_gathers = ContextVar("gathers", default=True)
#: A schedule may start from zero, and an update of zero shows nothing.
_TRIAL_RATE = 1e-2


def watch(parameter: Tensor, division: "Division") -> None:
    _install()
    vars(parameter)[_DIVISION] = division
    _slices[id(parameter)] = parameter


def check_optimizer(optimizer: Optimizer, *arguments: Any) -> None:
    """Local. Refuses an optimizer that has slices, and would need the whole matrices."""
    progress = len(optimizer.param_groups), len(_slices)
    if not _slices or _checked.get(optimizer) == progress:
        return
    recipe = getattr(optimizer, "_recipe", None)
    kind = type(optimizer) if recipe is None else recipe.optimizer_class
    given = optimizer.defaults if recipe is None else recipe.arguments
    # A subclass that keeps torch's `step` may have any constructor.
    step = inspect.unwrap(kind.step)
    kind = next(each for each in reversed(kind.__mro__) if _step_of(each) is step)
    accepted = inspect.signature(kind).parameters
    arguments_of_class = {name: value for name, value in given.items() if name in accepted}
    for group in optimizer.param_groups:
        if any(REPLACED in vars(each) for each in group["params"]):
            raise _C.UsageError(
                "The optimizer has a DTensor that a wrapper or a pipeline has since replaced, so "
                "it would get no gradient. Take the parameters from the model again."
            )
        if found := [each for each in group["params"] if id(each) in _slices]:
            make = functools.partial(_trial_step, kind, arguments_of_class, group)
            _C.require_elementwise(kind.__name__, make, found[0].device)
    _checked[optimizer] = progress


def _step_of(kind: type) -> object:
    step = getattr(kind, "step", None)
    return step and inspect.unwrap(step)


def _trial_step(
    kind: Any, arguments: dict[str, Any], group: dict[str, Any], parameter: Tensor
) -> Callable[[], object]:
    settings = {name: value for name, value in group.items() if name != "param_names"}
    if settings.get("lr") is not None:
        settings["lr"] = _TRIAL_RATE
    trial = kind([settings | {"params": [parameter]}], **arguments)
    if hasattr(trial, "train"):
        trial.train()
    return trial.step  # type: ignore[no-any-return]


def own_state_dict(optimizer: Optimizer) -> dict[str, Any]:
    """Local. The optimizer's `state_dict` with the states of this rank's slices, for C++."""
    token = _gathers.set(False)
    try:
        return optimizer.state_dict()
    finally:
        _gathers.reset(token)


def with_whole_states(optimizer: Optimizer, packed: dict[str, Any]) -> dict[str, Any]:
    """Collective if there are slices. An optimizer's `state_dict`, as for the unsplit model."""

    def gather(parameter: Tensor, division: "Division", value: Tensor) -> Tensor:
        is_slice = value.shape == parameter.shape
        return division.gather(value.to(parameter.device)).to(value.device) if is_slice else value

    return _map_states(optimizer, packed, gather)


def with_own_states(optimizer: Optimizer, packed: dict[str, Any]) -> dict[str, Any]:
    """Local. The reverse of `with_whole_states`."""

    def take(parameter: Tensor, division: "Division", value: Tensor) -> Tensor:
        is_whole = (
            value.dim() == parameter.dim() and value.shape[division.dim] == division.full_size
        )
        return division.slice(value).clone() if is_whole else value

    return _map_states(optimizer, packed, take)


def _map_states(
    optimizer: Optimizer,
    packed: dict[str, Any],
    change: Callable[[Tensor, "Division", Tensor], Tensor],
) -> dict[str, Any]:
    changed = {}
    # torch refuses groups of other lengths, with a message of its own.
    for group, saved in zip(optimizer.param_groups, packed["param_groups"], strict=False):
        for parameter, index in zip(group["params"], saved["params"], strict=False):
            if id(parameter) in _slices and index in packed["state"]:
                convert = functools.partial(change, parameter, vars(parameter)[_DIVISION])
                changed[index] = _pytree.tree_map_only(Tensor, convert, packed["state"][index])
    return packed | {"state": packed["state"] | changed} if changed else packed


@functools.cache
def _install() -> None:
    register_optimizer_step_pre_hook(check_optimizer)
    _loss_scaling.wrap_search()
    _wrap_state_dicts()
    _wrap_norm()
    _wrap_torchs_ddp()


def _wrap_state_dicts() -> None:
    """Rank 0's slices would otherwise be saved, and later loaded on every rank."""
    pack, unpack = Optimizer.state_dict, Optimizer.load_state_dict

    @functools.wraps(pack)
    def state_dict(self: Optimizer) -> dict[str, Any]:
        return with_whole_states(self, pack(self)) if _gathers.get() else pack(self)

    @functools.wraps(unpack)
    def load_state_dict(self: Optimizer, state_dict: dict[str, Any]) -> None:
        unpack(self, with_own_states(self, state_dict))

    Optimizer.state_dict = state_dict  # type: ignore[method-assign]
    Optimizer.load_state_dict = load_state_dict  # type: ignore[method-assign]


def _wrap_norm() -> None:
    """Replaces what torch's `no_grad` decorator calls, so that earlier imports get it too."""
    decorated: Any = clip_grad._get_total_norm
    measure = decorated.__wrapped__

    def get_total_norm(
        tensors: Tensor | Iterable[Tensor], norm_type: float = 2.0, *args: Any, **kwargs: Any
    ) -> Any:
        owners = {
            _memory_of(tensor): parameter
            for parameter in list(_slices.values())
            for tensor in (parameter, parameter.grad)
            if tensor is not None
        }
        whole, split, layouts = [], [], []
        for tensor in [tensors] if isinstance(tensors, Tensor) else tensors:
            owner = owners.get(_memory_of(tensor)) if owners else None
            if owner is None:
                whole.append(tensor)
            elif tensor is owner.grad:
                split.append(owner)
            else:
                split.append(tensor.detach().reshape(owner.shape))
                split[-1].grad = split[-1].detach()
                layouts.append(vars(owner)[_DIVISION].describe(split[-1]))
        if split:
            # The norm of a list does not change if some elements are replaced by their norm.
            whole.append(_C.model_gradient_norm(split, float(norm_type)))
        elif {each.shape for each in whole} & {
            each.shape for each in owners.values() if each.dim() > 1
        }:
            warnings.warn(
                "get_total_norm takes these tensors as whole, but some have the shape of a slice. "
                "For the norm of a split model, give it the parameters or their .grad, not copies.",
                stacklevel=1,
            )
        return measure(whole, norm_type, *args, **kwargs)

    (cell,) = (each for each in decorated.__closure__ if each.cell_contents is measure)
    cell.cell_contents = get_total_norm


def _memory_of(tensor: Tensor) -> object:
    """Equal for a tensor, its detached aliases and its views of all elements."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and not tensor.is_sparse
    has_memory = is_plain and tensor.numel() > 0 and not _C.is_sealed(tensor)
    return (tensor.data_ptr(), tensor.numel()) if has_memory else id(tensor)


def _wrap_torchs_ddp() -> None:
    """Over a group that spans the slices, it would overwrite them all with those of rank 0."""
    construct = DistributedDataParallel.__init__

    @functools.wraps(construct)
    def checked(*args: Any, **kwargs: Any) -> None:
        given = inspect.signature(construct).bind(*args, **kwargs).arguments
        group = given.get("process_group") or given.get("device_mesh")
        for parameter in given["module"].parameters():
            if id(parameter) in _slices:
                ranks = dist.get_process_group_ranks(group_or_default(group))
                if len(vars(parameter)[_DIVISION].ranks.intersection(ranks)) > 1:
                    raise _C.UsageError(
                        "The ranks of this data-parallel group have different slices of a "
                        'tensor-parallel model. Give it a group such as mesh["data"].'
                    )
        construct(*args, **kwargs)

    DistributedDataParallel.__init__ = checked  # type: ignore[method-assign]
