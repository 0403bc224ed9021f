"""Models from torch's `parallelize_module`, whose parameters are DTensors.

isograd works on plain tensors that have a layout. A wrapper or a pipeline therefore replaces each
DTensor with its local tensor for good, and makes it a DTensor again during its module's forward.
Without either, checkpoints and clipping work on plain views.
"""

import contextlib
import copy
import gc
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.optim import Optimizer

from isograd import _C
from isograd._groups import comm_of
from isograd._slice_guards import REPLACED
from isograd._slices import Slices, mark, refuse_pickling

_Value = TypeVar("_Value")


def is_dtensor(value: object) -> bool:
    # Importing the package is slow, and without it there is no DTensor.
    package = sys.modules.get("torch.distributed.tensor")
    return package is not None and isinstance(value, package.DTensor)


class _Placement:
    """How one DTensor is distributed. If it is split, this is its `Division`."""

    def __init__(self, tensor: Any, name: str) -> None:
        self._class, self._mesh = type(tensor), tensor.device_mesh
        self._placements, self._shape, self._stride = (
            tensor.placements,
            tensor.shape,
            tensor.stride(),
        )
        kinds = [type(each).__name__ for each in tensor.placements]
        if kinds not in (["Shard"], ["Replicate"]):
            raise _C.UsageError(
                f"{name} is a DTensor with the placements {tensor.placements}, but isograd takes "
                "only Shard or Replicate on a mesh of one dimension. Use torch's fully_shard and "
                "distributed checkpoints, which run on isograd's backend."
            )
        self.group: dist.ProcessGroup = self._mesh.get_group()
        self.ranks = frozenset(dist.get_process_group_ranks(self.group))
        self.is_split = kinds == ["Shard"]
        self.dim: int = tensor.placements[0].dim % tensor.dim() if self.is_split else 0

    @property
    def full_size(self) -> int:
        return int(self._shape[self.dim])

    def _own(self) -> tuple[int, int]:
        """This rank's first entry and their number, as `torch.chunk` divides them."""
        longest = -(-self.full_size // self.group.size())
        first = min(self.group.rank() * longest, self.full_size)
        return first, min(longest, self.full_size - first)

    def describe(self, parameter: Tensor) -> _C.Layout:
        comm = comm_of(self.group)
        return _C.describe_slice(parameter, comm, self.dim, self._own()[0], self.full_size)

    def slice(self, whole: Tensor) -> Tensor:
        return self.local(whole) if is_dtensor(whole) else whole.narrow(self.dim, *self._own())

    def gather(self, own: Tensor) -> Tensor:
        return self.wrap(own).full_tensor().clone()  # type: ignore[no-any-return]

    def wrap(self, own: Tensor) -> Any:
        return self._class.from_local(
            own, self._mesh, self._placements, shape=self._shape, stride=self._stride
        )

    def local(self, value: _Value) -> _Value:
        """The memory of a DTensor with this placement. Any other value is returned as it is."""
        if not is_dtensor(value):
            return value
        tensor: Any = value
        own = tensor.detach().redistribute(self._mesh, self._placements).to_local()
        return own.wait() if hasattr(own, "wait") else own  # type: ignore[no-any-return]

    def parameter(self, tensor: Tensor) -> nn.Parameter:
        """A plain parameter on the memory of the DTensor."""
        plain = nn.Parameter(self.local(tensor), tensor.requires_grad)
        if self.is_split:
            mark(plain, self)
        return plain

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Placement":
        return self

    def __reduce__(self) -> Any:
        refuse_pickling()


class _DuringForward:
    """Shows a module its parameters as DTensors. Backward then gives the plain ones gradients."""

    def __init__(self, placements: dict[str, _Placement]) -> None:
        self._placements = placements
        self._plain: list[dict[str, Any]] = []

    @_disable_dynamo
    def begin(self, module: Any, inputs: Any) -> None:
        self._plain.append({name: module._parameters[name] for name in self._placements})
        for name, placement in self._placements.items():
            module._parameters[name] = placement.wrap(module._parameters[name])

    @_disable_dynamo
    def end(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if self._plain:
            module._parameters.update(self._plain.pop())


def localize(model: nn.Module, group: dist.ProcessGroup, ignored: Collection[str] = ()) -> None:
    """Replaces the DTensors of a model that is about to be trained over `group`.

    Collective over their mesh. The optimizers that have them get the plain parameters too.
    """
    tensors = (*model.named_parameters(), *model.named_buffers())
    names = {each: name for name, each in tensors if is_dtensor(each) and name not in ignored}
    if not names:
        return
    placements = {each: _Placement(each, name) for each, name in names.items()}
    ranks = set(dist.get_process_group_ranks(group))
    is_fsdp = any(hasattr(module, "reshard") for module in model.modules())
    for tensor, placement in placements.items():
        shared = ranks & placement.ranks
        if len(shared) > 1 or is_fsdp or not isinstance(tensor, nn.Parameter):
            raise _C.UsageError(
                f"The model's {names[tensor]} is a DTensor that isograd's classes cannot take. "
                "They take the parameters of parallelize_module, with a group of ranks that have "
                'the same slices, such as mesh["data"], and nothing from fully_shard.'
            )

    plain = {tensor: placement.parameter(tensor) for tensor, placement in placements.items()}
    for module in model.modules():
        own = {name: each for name, each in module._parameters.items() if each in plain}
        if not own:
            continue
        module._parameters.update({name: plain[each] for name, each in own.items()})
        by_name = {name: placements[each] for name, each in own.items()}
        hooks = _DuringForward(by_name)
        module.register_forward_pre_hook(hooks.begin)
        module.register_forward_hook(hooks.end, prepend=True, always_call=True)
        Slices.attach(module, {name: each for name, each in by_name.items() if each.is_split})
    for tensor in plain:
        vars(tensor)[REPLACED] = True
    for each in gc.get_objects():
        if issubclass(type(each), Optimizer) and "param_groups" in vars(each):
            _replace_in(each, plain, placements)


def _replace_in(
    optimizer: Optimizer, plain: dict[Tensor, nn.Parameter], placements: dict[Tensor, _Placement]
) -> None:
    for group in optimizer.param_groups:
        group["params"][:] = [plain.get(each, each) for each in group["params"]]
    for tensor in plain.keys() & optimizer.state.keys():
        state = optimizer.state.pop(tensor).items()
        optimizer.state[plain[tensor]] = {k: placements[tensor].local(v) for k, v in state}


class PlainViews:
    """Plain parameters on the memory of the DTensors among some named tensors."""

    def __init__(self, named: Iterable[tuple[str, Any]]) -> None:
        self._placements = {
            each: _Placement(each, name) for name, each in named if is_dtensor(each)
        }
        self._plain = {each: how.parameter(each) for each, how in self._placements.items()}

    def of(self, value: Any) -> Any:
        return self._plain[value] if is_dtensor(value) else value

    def with_gradient(self, parameter: Any) -> Tensor:
        """A partial gradient is summed first."""
        if is_dtensor(parameter) and parameter.grad is not None:
            parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
            self._plain[parameter].grad = self._placements[parameter].local(parameter.grad)
        return self.of(parameter)  # type: ignore[no-any-return]

    def optimizer(self, optimizer: Optimizer | None) -> Optimizer | None:
        """A stand-in with the same settings and state, for the plain parameters."""
        if optimizer is None or not self._plain:
            return optimizer
        twin = copy.copy(optimizer)
        twin.param_groups = [g | {"params": list(g["params"])} for g in optimizer.param_groups]
        twin.state = defaultdict(dict, optimizer.state)
        _replace_in(twin, self._plain, self._placements)
        return twin

    @contextlib.contextmanager
    def loading(self, optimizer: Optimizer | None) -> Iterator[Optimizer | None]:
        """As `optimizer`, and afterwards gives the real one what the stand-in has got."""
        twin = self.optimizer(optimizer)
        yield twin
        if optimizer is None or twin is None or twin is optimizer:
            return
        optimizer.state.clear()
        for group, loaded in zip(optimizer.param_groups, twin.param_groups, strict=True):
            group.update(loaded, params=group["params"])
            for parameter in group["params"]:
                for key, value in twin.state.get(self.of(parameter), {}).items():
                    wraps = is_dtensor(parameter) and torch.is_tensor(value) and value.dim() > 0
                    wrapped = self._placements[parameter].wrap(value) if wraps else value
                    optimizer.state[parameter][key] = wrapped
