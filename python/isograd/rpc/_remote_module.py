"""A module that lives on another worker."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch import nn
from torch.futures import Future
from torch.utils import _pytree

from isograd import _C
from isograd._arguments import check_type
from isograd.rpc._calls import get_worker_info, rpc_async, rpc_sync
from isograd.rpc._rref import RRef, remote

_Self = TypeVar("_Self", bound="RemoteModule")


class RemoteModule(nn.Module):
    """Makes `module_cls(*args, **kwargs)` on a worker, and runs its forward passes there.

    It returns at once, so an error in making the module is raised at the first use. As a part of a
    remote call it travels like an `RRef`: all copies use the one module.

    Args:
        remote_device: `"WORKER/DEVICE"` or `"rank:RANK/DEVICE"`. Without a device, the CPU.
    """

    def __init__(
        self,
        remote_device: str,
        module_cls: Callable[..., nn.Module],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        check_type("args", args or (), (tuple, list), "a tuple")
        check_type("kwargs", kwargs or {}, Mapping, "a dict")
        self.on, self.device = _parse(remote_device)
        self.module_rref: RRef[nn.Module] = remote(
            self.on, _make, (module_cls, args or (), kwargs or {}, self.device)
        )

    @staticmethod
    def init_from_module_rref(remote_device: str, module_rref: RRef[nn.Module]) -> "RemoteModule":
        """A RemoteModule for a module that exists. It stays on its worker and its device."""
        check_type("module_rref", module_rref, RRef, "an RRef")
        module = RemoteModule.__new__(RemoteModule)
        nn.Module.__init__(module)
        module.on, module.device = _parse(remote_device)
        module.module_rref = module_rref
        return module

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the module, and returns its output.

        For a module on an accelerator, arguments that are tensors move to its device. The output's
        tensors arrive on the CPU, unless this worker has a device map for that one.
        """
        return rpc_sync(*self._forward_call(args, kwargs))

    def forward_async(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """As `forward`, but returns a future of the output."""
        return rpc_async(*self._forward_call(args, kwargs))

    def _forward_call(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[int, Callable[..., Any], Sequence[Any]]:
        owner = self.module_rref.owner().id
        is_mapped = _C.has_device_map(owner)
        return owner, _forward, (self.module_rref, self.device, is_mapped, args, kwargs)

    def remote_parameters(self, recurse: bool = True) -> list[RRef[nn.Parameter]]:
        """An `RRef` for each of the module's parameters, as `DistributedOptimizer` takes them."""
        references = rpc_sync(self.module_rref.owner(), _parameters, (self.module_rref, recurse))
        return cast(list[RRef[nn.Parameter]], references)

    def get_module_rref(self) -> RRef[nn.Module]:
        return self.module_rref

    def train(self: _Self, mode: bool = True) -> _Self:
        """Sets the mode of the module on its worker. `eval` does so too."""
        rpc_sync(self.module_rref.owner(), _train, (self.module_rref, mode))
        self.training = mode
        return self

    def extra_repr(self) -> str:
        return f"on={self.on!r}, device={self.device!r}"


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise _C.UsageError(
            f"RemoteModule does not support {name}, because its module is on another worker. Use "
            "remote_parameters(), or pass get_module_rref() to a function on that worker."
        )

    return refuse


# These would act on the empty local object, and so silently miss the real module. A parent's
# `parameters`, `state_dict` and `to` reach them too.
for _name in (
    *("parameters", "named_parameters", "buffers", "named_buffers"),
    *("children", "named_children", "modules", "named_modules"),
    *("register_parameter", "register_buffer", "add_module"),
    *("register_forward_hook", "register_forward_pre_hook", "register_backward_hook"),
    *("state_dict", "load_state_dict", "apply", "requires_grad_", "zero_grad", "share_memory"),
    *("to", "cpu", "cuda", "ipu", "xpu", "type", "float", "double", "half", "bfloat16"),
):
    setattr(RemoteModule, _name, _refusal(_name))


def _parse(remote_device: str) -> tuple[str, str]:
    """The worker's name and the device."""
    check_type("remote_device", remote_device, str, 'a string such as "worker1/cpu"')
    parts = re.fullmatch(r"(?:rank:(\d+)|([^/]+))(?:/([^/]+))?", remote_device)
    if parts is None:
        raise _C.UsageError(
            f'remote_device is "{remote_device}", but must be like "worker1/cpu" or "rank:1/cpu".'
        )
    rank, name, device = parts.groups()
    return get_worker_info(name or int(rank)).name, str(torch.device(device or "cpu"))


# The functions below run on the module's worker.


def _make(
    factory: Callable[..., nn.Module], args: Sequence[Any], kwargs: Mapping[str, Any], device: str
) -> nn.Module:
    module = factory(*args, **kwargs)
    if not isinstance(module, nn.Module):
        raise _C.UsageError(f"module_cls must make an nn.Module, but made {type(module)}.")
    module.to(device)
    return module


def _forward(
    rref: RRef[nn.Module],
    device: str,
    is_mapped: bool,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    module = rref.local_value()
    if torch.device(device).type == "cpu":
        return module(*args, **kwargs)

    def move(value: Any) -> Any:
        return value.to(device) if isinstance(value, torch.Tensor) else value

    output = module(*map(move, args), **{name: move(value) for name, value in kwargs.items()})
    # Without a map, the caller may not have the device.
    return output if is_mapped else _pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, output)


def _parameters(rref: RRef[nn.Module], recurse: bool) -> list[RRef[nn.Parameter]]:
    return [RRef(parameter) for parameter in rref.local_value().parameters(recurse)]


def _train(rref: RRef[nn.Module], mode: bool) -> None:
    rref.local_value().train(mode)
