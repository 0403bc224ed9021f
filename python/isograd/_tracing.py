"""Traces a model with torch.fx, and records what fx itself would drop.

A graph has only the operators of one run of `forward`. So the model is traced once for each mode
that it may run in, and each node remembers the `no_grad` and `autocast` blocks around it.
"""

import contextlib
import copy
import pickle
import random
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn
from torch.utils.checkpoint import CheckpointFunction

from isograd import _C

#: The attributes of a tensor that are operators, and so depend on the grad mode.
_VIEWS = ("T", "mT", "H", "mH", "real", "imag")
_RETRACES = 32


class UntraceableError(Exception):
    """torch.fx itself has failed on the model as it is."""


class _UnfaithfulError(RuntimeError):
    """torch.fx would give a graph, but one that does not do what the code does."""


@dataclass
class Mode:
    """When a trace is valid."""

    grad_enabled: bool
    #: By a module's path, each `training` flag that the traced code has read.
    training: dict[str, bool] = field(default_factory=dict)
    #: Why the model cannot be traced in this mode, if it cannot.
    problem: str | None = None

    def covers(self, grad_enabled: bool, training: Mapping[str, bool]) -> bool:
        return self.grad_enabled == grad_enabled and self.training.items() <= training.items()


@dataclass
class Block:
    """What the traced code has set around a node."""

    grad_enabled: bool
    inference: bool
    autocasts: list[torch.autocast]
    #: The flags of the called module and its children that `forward` itself has set.
    training: dict[nn.Module, bool]

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            if self.inference:
                stack.enter_context(torch.inference_mode())
            stack.enter_context(torch.set_grad_enabled(self.grad_enabled))
            for autocast in self.autocasts:
                stack.enter_context(copy.copy(autocast))
            for module, flag in self.training.items():
                stack.callback(setattr, module, "training", module.training)
                module.training = flag
            return function(*args, **kwargs)


@dataclass
class Trace:
    mode: Mode
    nodes: list[fx.Node] = field(default_factory=list)
    #: Only for the nodes that do not run in the mode of the whole call.
    blocks: dict[fx.Node, Block] = field(default_factory=dict)


def trace_modes(model: nn.Module, cuts: Sequence[str]) -> list[Trace]:
    """Traces the model as it is, in training and in evaluation, each with gradients and without.

    Modes that the traced code cannot tell apart share a trace. The first trace is that of the model
    as it is, with gradients. If it fails this raises, and any other failure waits for its mode.
    """
    given = {path: module.training for path, module in model.named_modules()}
    traces: list[Trace] = []
    for training in given, dict.fromkeys(given, True), dict.fromkeys(given, False):
        for grad_enabled in True, False:
            if any(each.mode.covers(grad_enabled, training) for each in traces):
                continue
            traces.append(trace := Trace(Mode(grad_enabled)))
            try:
                if _Tracer(cuts, training, trace).record(model):
                    _check_random_numbers(model, cuts, training, trace)
            except Exception as error:
                trace.mode.problem = (
                    f"torch.fx cannot trace {type(model).__name__}: {str(error).rstrip('.')}. Move "
                    "that code into a submodule, or give Pipeline a list of the model's layers."
                )
                if len(traces) == 1:
                    kind = (
                        _C.UsageError if isinstance(error, _UnfaithfulError) else UntraceableError
                    )
                    raise kind(trace.mode.problem) from error
    return traces


def generator_states(device: torch.device | None = None) -> tuple[object, ...]:
    """Those of Python, of NumPy, and of torch on the CPU and on `device`."""
    states = [torch.get_rng_state()]
    if device is not None and device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    numpy = sys.modules.get("numpy")
    of_numpy = numpy and pickle.dumps(numpy.random.get_state())
    return [each.tolist() for each in states], random.getstate(), of_numpy


def _check_random_numbers(
    model: nn.Module, cuts: Sequence[str], training: Mapping[str, bool], trace: Trace
) -> None:
    """Raises unless the draws seem to change nothing, as with LayerDrop at a probability of 0."""

    def lines(each: Trace) -> list[str | None]:
        return [node.format_node() for node in each.nodes]

    def is_same_again() -> bool:
        _Tracer(cuts, training, again := Trace(Mode(trace.mode.grad_enabled))).record(model)
        return lines(again) == lines(trace)

    has_constant = any("_tensor_constant" in str(node.target) for node in trace.nodes)
    if has_constant or not all(is_same_again() for _ in range(_RETRACES)):
        raise _UnfaithfulError("it draws random numbers that would be the same in every call")
    warnings.warn(
        f"The forward of {type(model).__name__} draws random numbers, which changed nothing in "
        f"{_RETRACES} traces and will not be drawn again. If they can, move that code into a "
        "submodule.",
        stacklevel=1,
    )


class _Tracer(fx.Tracer):
    """Traces only into modules that contain a cut, so that the others may run any Python."""

    proxy_buffer_attributes = True

    def __init__(self, cuts: Sequence[str], training: Mapping[str, bool], trace: Trace) -> None:
        super().__init__()
        self._cuts, self._training, self._trace = cuts, training, trace
        self._autocasts: list[torch.autocast] = []
        self._written: dict[nn.Module, bool] = {}

    def record(self, model: nn.Module) -> bool:
        """Returns whether the traced code has drawn random numbers."""
        generators = generator_states()
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(self._trace.mode.grad_enabled),
            _leaving_no_proxy(model),
            self._watching_flags(model),
            self._watching_autocast(),
            self._keeping_functions(),
            _taking_views_at_once(),
        ):
            nodes = list(self.trace(model).nodes)
        self._trace.nodes = nodes
        return generators != generator_states()

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return not any(cut.startswith(f"{module_qualified_name}.") for cut in self._cuts)

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, torch.Tensor) and a.grad_fn is not None:
            raise _UnfaithfulError(
                "it computes on `parameters()`, and the result would stay constant"
            )
        return super().create_arg(a)

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(*args, **kwargs)
        if not node.op.startswith("call_"):
            return node
        grad_enabled, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        # Otherwise torch turns forward-mode gradients off only in the `forward` of a Function.
        if not (inference or torch._C._is_fwd_grad_enabled()):
            raise _UnfaithfulError(
                "it calls an autograd Function through an alias of `apply`, which would lose the "
                "Function's backward"
            )
        called = self.root.get_submodule(str(node.target)) if node.op == "call_module" else None
        inside = called.modules() if called is not None and self._written else ()
        flags = {each: self._written[each] for each in inside if each in self._written}
        if grad_enabled != self._trace.mode.grad_enabled or inference or self._autocasts or flags:
            self._trace.blocks[node] = Block(grad_enabled, inference, self._autocasts[:], flags)
        return node

    def _watching_flags(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        """Shows the traced code this mode's `training` flags, and leaves the real ones alone."""
        paths = {id(module): path for path, module in model.named_modules()}

        def read(module: nn.Module) -> bool:
            if id(module) not in paths:
                return bool(vars(module).get("training", True))
            if module in self._written:
                return self._written[module]
            path = paths[id(module)]
            return self._trace.mode.training.setdefault(path, self._training[path])

        def write(module: nn.Module, flag: bool) -> None:
            if id(module) in paths:
                self._written[module] = flag
            else:
                vars(module)["training"] = flag

        return _patched(nn.Module, training=property(read, write))

    def _watching_autocast(self) -> contextlib.AbstractContextManager[None]:
        """Asking torch would not show a block that turns off the autocast of a later caller."""
        enter, leave = torch.autocast.__enter__, torch.autocast.__exit__

        def on_enter(block: torch.autocast) -> Any:
            self._autocasts.append(copy.copy(block))
            return enter(block)  # type: ignore[no-untyped-call]

        def on_exit(block: torch.autocast, *error: Any) -> Any:
            self._autocasts.pop()
            return leave(block, *error)

        return _patched(torch.autocast, __enter__=on_enter, __exit__=on_exit)

    def _keeping_functions(self) -> contextlib.AbstractContextManager[None]:
        """Makes one node of an autograd Function. fx would trace its forward, and lose backward."""
        original = vars(torch.autograd.Function)["apply"]

        def apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
            if kind is CheckpointFunction:
                function, _, *inputs = args
                return function(*inputs)
            call = original.__get__(None, kind)
            parts: list[Any] = []
            fx.node.map_aggregate((args, kwargs), parts.append)
            if not any(isinstance(each, fx.Proxy) for each in parts):
                return call(*args, **kwargs)
            return self.create_proxy("call_function", as_target(call), args, kwargs)

        return _patched(torch.autograd.Function, apply=classmethod(apply))


def as_target(function: Callable[..., Any]) -> Callable[..., Any]:
    """A plain function, which is all that fx can generate a call to."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return call


@contextlib.contextmanager
def _leaving_no_proxy(model: nn.Module) -> Iterator[None]:
    """Undoes the traced code's assignments of its values to modules, before the next trace."""
    attributes = [(vars(each), dict(vars(each))) for each in model.modules()]
    buffers = [(each._buffers, dict(each._buffers)) for each in model.modules()]
    try:
        yield
        for now, before in buffers:
            for name, value in now.items():
                if isinstance(value, fx.Proxy) and before.get(name) is not None:
                    raise _UnfaithfulError(
                        f"it assigns to the buffer {name}, which no call would do"
                    )
    finally:
        stores: list[tuple[dict[str, Any], dict[str, Any]]] = [*attributes, *buffers]
        for now, before in stores:
            for name in [name for name, value in now.items() if isinstance(value, fx.Proxy)]:
                if name in before:
                    now[name] = before[name]
                else:
                    del now[name]


def _taking_views_at_once() -> contextlib.AbstractContextManager[None]:
    """fx makes the node of `x.T` at its first use, which may be in another block."""
    lazily = fx.Proxy.__getattr__

    def attribute(proxy: fx.Proxy, name: str) -> Any:
        if name in _VIEWS:
            return proxy.tracer.create_proxy("call_function", getattr, (proxy, name), {})
        return lazily(proxy, name)

    return _patched(fx.Proxy, __getattr__=attribute)


@contextlib.contextmanager
def _patched(kind: type, **members: Any) -> Iterator[None]:
    before = dict(vars(kind))
    try:
        for name, member in members.items():
            setattr(kind, name, member)
        yield
    finally:
        for name in members:
            if name in before:
                setattr(kind, name, before[name])
            else:
                delattr(kind, name)
