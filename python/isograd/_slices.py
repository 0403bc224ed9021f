"""Parameters that are slices of larger tensors, and how `state_dict` shows those as whole."""

import copy
import warnings
import weakref
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from isograd import _C, _slice_guards

_LAYOUT = "_isograd_layout"


class Division(Protocol):
    """How one tensor is divided among ranks."""

    @property
    def dim(self) -> int: ...
    @property
    def full_size(self) -> int: ...
    @property
    def ranks(self) -> frozenset[int]: ...
    def describe(self, parameter: Tensor) -> _C.Layout: ...
    def slice(self, whole: Tensor) -> Tensor: ...
    def gather(self, own: Tensor) -> Tensor: ...


def mark(parameter: Tensor, division: Division) -> None:
    """Local. Enters the division in the layout of `parameter`, for as long as that lives."""
    if _LAYOUT not in vars(parameter):
        vars(parameter)[_LAYOUT] = division.describe(parameter)
        _slice_guards.watch(parameter, division)


def own_slice(module: nn.Module, attribute: str, name: str) -> Tensor:
    """A split parameter, or a tensor that stands in for it, as in `functional_call`."""
    parameter = module._parameters.get(attribute)
    if parameter is None or (type(parameter) is nn.Parameter and _LAYOUT not in vars(parameter)):
        raise _C.UsageError(
            f"A split parameter of {name} has been replaced. Resize it before tensor_parallel, "
            "and load weights in place. It cannot be parametrized, or given to fully_shard."
        )
    return parameter


@dataclass(eq=False)
class _Loan:
    """A whole tensor in a `state_dict`. An edit to it is carried over to the slice."""

    name: str
    whole: Tensor
    version: int
    #: Once the parameter has another, `whole` is out of date.
    parameter_version: int


class Slices:
    """The split parameters of one module, and its hooks for them."""

    def __init__(self, module: nn.Module, divisions: dict[str, Division]) -> None:
        self._module = weakref.ref(module)
        self._divisions = divisions
        self._loans: list[_Loan] = []
        self._forward_hook: RemovableHandle | None = None

    @classmethod
    def attach(cls, module: Any, divisions: dict[str, Division]) -> None:
        self = cls(module, divisions)
        for name, division in divisions.items():
            mark(module.get_parameter(name), division)
        module.register_state_dict_pre_hook(self._settle)
        module._register_state_dict_hook(self._after_state_dict)
        module._register_load_state_dict_pre_hook(self._before_load)

    def _after_state_dict(self, module: nn.Module, state: Any, prefix: str, metadata: Any) -> None:
        for name, division in self._divisions.items():
            parameter = own_slice(module, name, prefix.rstrip("."))
            # With keep_vars the entry is the parameter itself.
            if state.get(prefix + name, parameter) is not parameter and not parameter.is_meta:
                with torch.inference_mode(False):
                    whole = division.gather(state[prefix + name])
                    loan = _Loan(name, whole, whole._version, parameter._version)
                    state[prefix + name] = self._lend(module, loan)

    def _lend(self, module: nn.Module, loan: _Loan) -> Tensor:
        self._loans.append(loan)
        self._forward_hook = self._forward_hook or module.register_forward_pre_hook(self._settle)
        entry = loan.whole.detach()
        weakref.finalize(entry, self._take_back, loan).atexit = False
        return entry

    def _take_back(self, loan: _Loan) -> None:
        self._settle()
        self._loans.remove(loan)
        if not self._loans and self._forward_hook is not None:
            self._forward_hook.remove()
            self._forward_hook = None

    def _settle(self, *arguments: Any) -> None:
        module = self._module()
        for loan in list(self._loans):
            if module is None or loan.whole._version == loan.version:
                continue
            loan.version, parameter = loan.whole._version, getattr(module, loan.name)
            if parameter._version == loan.parameter_version:
                write(parameter, self._divisions[loan.name].slice(loan.whole))
                loan.parameter_version = parameter._version
            else:
                warnings.warn(
                    "An edit to a split entry of a state_dict does not reach the model, whose "
                    "weights have changed since. Take a new state_dict, or load this one.",
                    stacklevel=1,
                )

    def _before_load(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        self._settle()
        for name, division in self._divisions.items():
            value = state.get(prefix + name)
            if not isinstance(value, Tensor):
                continue
            if value.shape[division.dim :][:1] == (division.full_size,):
                state[prefix + name] = division.slice(value)
            elif value.shape == getattr(self._module(), name).shape and _LAYOUT not in vars(value):
                warnings.warn(
                    "load_state_dict got a tensor with the shape of a slice, and takes it for this "
                    "rank's own. If all ranks got the same one, the model is wrong now. Give it "
                    "whole tensors, as state_dict returns them.",
                    stacklevel=1,
                )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Slices":
        module = self._module()
        assert module is not None
        for name, division in self._divisions.items():
            if type(twin := copy.deepcopy(getattr(module, name), memo)) is nn.Parameter:
                mark(twin, division)
        memo[id(self)] = Slices(memo[id(module)], self._divisions)
        return memo[id(self)]  # type: ignore[no-any-return]

    def __reduce__(self) -> NoReturn:
        refuse_pickling()


def refuse_pickling() -> NoReturn:
    raise _C.UsageError(
        "A tensor-parallel module cannot be pickled. Use isograd.save, or take its state_dict on "
        "all ranks."
    )


@torch.no_grad()
def write(parameter: Tensor, values: Tensor) -> None:
    """Local. Overwrites as much of the parameter as this rank holds."""
    if _C.is_sealed(parameter):
        begin, own = _C.local_range(parameter)
        own.copy_(values.reshape(-1)[begin : begin + own.numel()])
    else:
        parameter.copy_(values)


def whole_shape(tensor: Tensor) -> tuple[int, ...]:
    """The shape that `tensor` has in the unsplit model."""
    shape = list(tensor.shape)
    if split := _C.split_of(tensor):
        dim, _, full_size = split
        shape[dim] = full_size
    return tuple(shape)


def write_whole(tensor: Tensor, whole: Tensor) -> None:
    """As `write`, for values of the unsplit model."""
    if split := _C.split_of(tensor):
        dim, first, _ = split
        whole = whole.narrow(dim, first, tensor.shape[dim])
    write(tensor, whole)
