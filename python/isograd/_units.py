"""Gathers a unit's sharded parameters whenever torch is about to use them.

A unit, as in FSDP, is a module in `shard_parameters`. Its parameters are gathered together.
"""

import dataclasses
from typing import Any, NoReturn

import torch
from torch import nn
from torch._compile import _disable_dynamo
from torch.utils import _pytree

from isograd import _C
from isograd._outputs import replace_in, tensors_in

#: The attributes that every module has, and in which no tensor with a graph is left.
_BOOKKEEPING = vars(nn.Module()).keys() - {"_buffers"}


def attach(module: Any, param_dtype: torch.dtype | None) -> None:
    """Local. Hooks a unit for good, because its parameters stay sharded after the wrapper goes."""
    hooks = vars(module).get("_isograd_hooks")
    if hooks is None:
        hooks = vars(module)["_isograd_hooks"] = _Hooks()
        # Ours run first and last, because the user's hooks may read the parameters.
        module.register_forward_pre_hook(hooks.before_forward, prepend=True, with_kwargs=True)
        module.register_forward_hook(hooks.after_forward, always_call=True)
        module.register_state_dict_pre_hook(hooks.before_state_dict)
        module._register_state_dict_hook(hooks.after_state_dict)
        module.register_load_state_dict_pre_hook(hooks.before_load)
        module.register_load_state_dict_post_hook(hooks.after_load)
    hooks.targets = _C.UnitList(list(module.parameters()), module)
    hooks.param_dtype = param_dtype
    for each in module.modules():
        if isinstance(each, nn.RNNBase):
            # On a GPU this would move the gathered weights into a buffer that is never released.
            vars(each)["flatten_parameters"] = lambda: None


class _Hooks:
    targets: _C.UnitList
    param_dtype: torch.dtype | None

    def __init__(self) -> None:
        # One entry for each use in progress. It is None if the use gathered nothing, or failed to.
        self._scopes: list[_C.UnshardScope | None] = []
        # For each call in progress, the copies that casting has made, and what they held at first.
        self._copies: list[list[tuple[Any, object]]] = []
        # For each call in progress, the frozen parameters that it sees as aliases.
        self._aliased: list[list[tuple[nn.Module, str, nn.Parameter]]] = []

    def _end(self, outputs: list[torch.Tensor]) -> None:
        if self._scopes and (scope := self._scopes.pop()):
            scope.end(outputs)

    @_disable_dynamo
    def before_forward(self, module: nn.Module, inputs: Any, keywords: Any) -> Any:
        # `after_forward` runs even if the gathering raises.
        self._scopes.append(None)
        self._copies.append([])
        self._aliased.append([])
        self._scopes[-1] = self.targets.gather_for_call()
        if self.param_dtype is None or not self.targets.casts():
            return None
        dtype = self.param_dtype
        if torch._C._current_graph_task_id() != -1:
            self._aliased[-1] = _alias_frozen(module)

        def cast(argument: Any) -> Any:
            result = _cast(dtype, argument)
            if result is not argument:
                self._copies[-1].append((result, _state_of(result)))
            return result

        return tuple(map(cast, inputs)), {name: cast(value) for name, value in keywords.items()}

    @_disable_dynamo
    def after_forward(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        for owner, name, parameter in self._aliased.pop() if self._aliased else ():
            owner._parameters[name] = parameter
        tensors = list(tensors_in(output))
        if any(map(_C.is_sharded_param, tensors)):
            output = replace_in(output, _is_sharded, _copy_if_sharded)
            tensors = list(tensors_in(output))
        if torch.is_grad_enabled():
            tensors += _C.tensors_left_on(module, _BOOKKEEPING)
        self._end(tensors)
        copies = self._copies.pop() if self._copies else ()
        if any(_state_of(copy) != before for copy, before in copies):
            raise _C.UsageError(
                f"A {type(module).__name__} has changed one of its arguments in place, but its "
                f"caller would not see that: the argument was a copy in {self.param_dtype}. "
                "Return the result instead, or cast the argument before the call."
            )
        return output

    def before_state_dict(self, module: nn.Module, prefix: str, keep_vars: bool) -> None:
        self._scopes.append(None if keep_vars else self.targets.gather())

    def after_state_dict(
        self, module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any
    ) -> None:
        if self._scopes[-1] is not None:
            for name, value in state.items():
                if name.startswith(prefix) and isinstance(value, torch.Tensor):
                    state[name] = _C.lend_if_sharded(value)
        self._end([])

    def before_load(self, *arguments: Any) -> None:
        self._scopes.append(self.targets.gather())

    def after_load(self, *arguments: Any) -> None:
        if scope := self._scopes.pop():
            scope.end_edit()

    def __reduce__(self) -> NoReturn:
        raise _C.UsageError(
            "A module with sharded parameters cannot be copied or pickled. Use isograd.save, or "
            "take its state_dict on all ranks."
        )


def _alias_frozen(unit: nn.Module) -> list[tuple[nn.Module, str, nn.Parameter]]:
    """Replaces the gathered frozen parameters with aliases, for a call that a checkpoint repeats.

    The checkpoint would keep such a parameter itself, whose dtype changes back after the call.
    """
    frozen = [
        (owner, name, each)
        for owner in unit.modules()
        for name, each in owner._parameters.items()
        if isinstance(each, nn.Parameter) and not each.requires_grad and not _C.is_sealed(each)
    ]
    for owner, name, parameter in frozen:
        vars(owner)["_parameters"][name] = parameter.detach()
    return frozen


def _cast(dtype: torch.dtype, argument: Any) -> Any:
    """Casts the floating-point tensors in an argument, through containers and dataclasses.

    Casting copies the containers on the way, so it leaves alone other objects, such as a cache that
    the unit must fill, and any argument with nothing to cast.
    """

    def differs(value: object) -> bool:
        return (
            isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype != dtype
        )

    def needs_cast(leaf: object) -> bool:
        if dataclasses.is_dataclass(leaf):
            return any(map(differs, tensors_in(leaf)))
        return differs(leaf)

    def cast(leaf: Any) -> Any:
        return replace_in(leaf, differs, lambda each: each.to(dtype)) if needs_cast(leaf) else leaf

    return _pytree.tree_map(cast, argument) if _pytree.tree_any(needs_cast, argument) else argument


def _state_of(argument: Any) -> object:
    """Changes when a container's items do, or a tensor's values."""
    leaves, structure = _pytree.tree_flatten(argument)
    tensors = (each for each in tensors_in(argument) if not each.is_inference())
    return structure, [id(leaf) for leaf in leaves], [each._version for each in tensors]


def _is_sharded(value: object) -> bool:
    return isinstance(value, torch.Tensor) and _C.is_sharded_param(value)


def _copy_if_sharded(tensor: torch.Tensor) -> torch.Tensor:
    """Copies a view of gathered parameters, which would lose its values when they are released."""
    return tensor.clone() if _C.is_sharded_param(tensor) else tensor
