"""Keeps torch's own clipping, loss scaling and optimizers right on parameters that are slices.

They would treat a slice as a whole tensor. The hooks here are installed with the first slice, and
act only on slices.
"""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils import _pytree

from isograd import _C, _loss_scaling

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
    measure = clip_grad._get_total_norm

    @functools.wraps(measure)
    def get_total_norm(
        tensors: Tensor | Iterable[Tensor], norm_type: float = 2.0, *args: Any, **kwargs: Any
    ) -> Tensor:
        owners = {id(each.grad): each for each in list(_slices.values()) if each.grad is not None}
        given = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        whole = [each for each in given if id(each) not in owners]
        if split := [owners[id(each)] for each in given if id(each) in owners]:
            # A norm counts as much as the elements that it is the norm of.
            whole.append(_C.model_gradient_norm(split, float(norm_type)))
        return measure(whole, norm_type, *args, **kwargs)

    clip_grad._get_total_norm = torch.nn.utils.get_total_norm = get_total_norm
