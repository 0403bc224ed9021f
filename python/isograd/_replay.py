"""Runs one virtual stage of a model by replaying the model's own `forward`.

Every virtual stage starts `forward` from the top. A *step* is the call of a layer, or an operator
between the layers that draws random numbers, or reads a layer's weight or the result of a step. The
steps of earlier virtual stages are not computed again: their results come from a `Record`, with a
handle for each tensor. So the Python code reaches the same state at almost no cost. The stage then
computes its own steps, and stops at the first layer of a later stage. It sends on the record, with
the values of the handles that are still alive.

Whatever depends on the inputs alone, such as a mask, is no step, and each stage computes it.
"""

import contextlib
import contextvars
import functools
import io
import itertools
import pickle
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from isograd import _C
from isograd._outputs import replace_in, tensors_in
from isograd._side_effects import Contents, context_since, version_of
from isograd._stand_ins import FUNCTION_OUTSIDE_LAYERS, Handle, operator_name, unwrapped
from isograd._tracing import generator_states


@dataclass
class Part:
    """A layer or one of its tensors: its first name, and the virtual stages that have it."""

    name: str
    virtual_stages: set[int] = field(default_factory=set)


@dataclass
class Record:
    """What the virtual stages so far have done with one micro-batch."""

    #: Each step's name, and its result pickled without the tensors.
    steps: list[tuple[str, bytes]] = field(default_factory=list)
    #: By a handle's number. One that has died has an empty tensor, so that the positions in a
    #: message, by which gradients return, do not depend on when Python collects garbage.
    values: list[Tensor] = field(default_factory=list)
    #: The numbers of the handles that are alive.
    alive: set[int] = field(default_factory=set)
    #: Those of them whose values have shared memory, which their copies no longer do.
    aliased: set[int] = field(default_factory=set)


class _Cut(BaseException):
    """Leaves `forward` at the end of a virtual stage. A model's `except Exception` lets it pass."""


class Replay(TorchFunctionMode):
    """One virtual stage's run of a model on one micro-batch."""

    def __init__(
        self,
        layers: Mapping[nn.Module, Part],
        weights: Mapping[int, Part],
        virtual_stage: int,
        device: torch.device,
        received: Record,
        *,
        is_last: bool,
    ) -> None:
        """`weights` has the layers' parameters and buffers, by id."""
        super().__init__()
        self._layers, self._weights, self._virtual_stage = layers, weights, virtual_stage
        self._device, self._received, self._is_last = device, received, is_last
        self._steps: list[tuple[str, bytes]] = []
        self._handles: weakref.WeakValueDictionary[int, Handle] = weakref.WeakValueDictionary()
        self._handles_made = 0
        self._in_step = False
        self._context = contextvars.copy_context()
        #: None once the replay has caught up with the record.
        self._generators = generator_states(device) if received.steps else None
        self._versions = {each: version_of(received.values[each]) for each in received.aliased}
        self._sent = Record()

    def run(self, forward: Callable[[], Any]) -> Any:
        """The model's output on the last virtual stage, and a `Record` on the others."""
        with contextlib.suppress(_Cut), self._intercepting_layers(), self:
            output = forward()
            with self._step():
                self._catch_up("the end of forward")
                return self._finish(unwrapped(output))
        return self._sent

    @contextlib.contextmanager
    def _intercepting_layers(self) -> Iterator[None]:
        """`_compiled_call_impl` alone lies outside a module's hooks, which a stage skips too."""
        calls = {layer: layer._compiled_call_impl for layer in self._layers}
        try:
            for layer, compiled in calls.items():
                call = functools.partial(self._call_layer, layer, compiled or layer._call_impl)
                vars(layer)["_compiled_call_impl"] = call
            yield
        finally:
            for layer, compiled in calls.items():
                vars(layer)["_compiled_call_impl"] = compiled

    @contextlib.contextmanager
    def _step(self) -> Iterator[None]:
        """Steps do not nest, and the operators inside one run at full speed."""
        overrides: Any = torch.overrides
        on_top = overrides._get_current_function_mode() is self
        with overrides._pop_mode_temporarily() if on_top else contextlib.nullcontext():
            self._in_step = True
            try:
                yield
            finally:
                self._in_step = False

    def _call_layer(
        self, layer: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._in_step:
            return call(*args, **kwargs)
        part = self._layers[layer]
        with self._step():
            if len(self._steps) < len(self._received.steps):
                return self._replayed(part.name, (args, kwargs))
            self._catch_up(part.name)
            if self._virtual_stage in part.virtual_stages:
                return self._computed(part.name, call, args, kwargs, is_layer=True)
            if self._virtual_stage < max(part.virtual_stages):
                self._finish(None)
                raise _Cut
            raise _C.UsageError(
                f"The model calls {part.name}, which is in part {max(part.virtual_stages)}, after "
                f"a layer of part {self._virtual_stage}. Choose split_at so that both are in one "
                "part, or give Pipeline a list of the model's layers."
            )

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._in_step:
            return func(*args, **kwargs)
        name, tensors = operator_name(func), list(tensors_in((args, kwargs)))
        weights = [self._weights[id(each)] for each in tensors if id(each) in self._weights]
        if not (weights or _is_random(name) or any(isinstance(each, Handle) for each in tensors)):
            return func(*args, **kwargs)
        with self._step():
            if len(self._steps) < len(self._received.steps):
                return self._replayed(name, tensors)
            self._catch_up(name)
            result = self._computed(name, func, args, kwargs, is_layer=False)
            # This rank may have the weight for another virtual stage, whose gradients it reduces
            # at another time.
            for weight in weights if any(True for _ in tensors_in(result)) else ():
                if self._virtual_stage not in weight.virtual_stages:
                    raise _C.UsageError(foreign_weight(weight))
            is_of_other_stage = weights and isinstance(result, torch.device)
            return self._local(result) if is_of_other_stage else result

    def _replayed(self, name: str, arguments: object) -> Any:
        self._handles_in(arguments)
        recorded, result = self._received.steps[len(self._steps)]
        if recorded != name:
            raise _diverged(name, recorded)
        self._steps.append((name, result))
        return _Unpickler(result, self._restored).load()

    def _restored(self, description: Any) -> Handle | torch.device:
        if isinstance(description, str):
            return self._local(torch.device(description))
        number, shape, dtype = description
        if number < self._handles_made:
            return self._handles[number]
        is_alive = number in self._received.alive
        return self._new_handle(self._received.values[number] if is_alive else None, shape, dtype)

    def _local(self, device: torch.device) -> torch.device:
        """As with the tensors in a message, any device but the CPU stands for this stage's."""
        return device if device.type == "cpu" else self._device

    def _catch_up(self, name: str) -> None:
        """Checks, when the record ends, that replaying it has led to the sender's state."""
        if len(self._steps) < len(self._received.steps):
            raise _diverged(name, self._received.steps[len(self._steps)][0])
        before, self._generators = self._generators, None
        if before is not None and before != generator_states(self._device):
            raise _C.UsageError(
                "The model draws random numbers outside its layers that each stage would draw "
                "anew, as Python's and NumPy's are. Use torch.rand, or draw them in a layer."
            )

    def _computed(
        self, name: str, call: Callable[..., Any], args: Any, kwargs: Any, *, is_layer: bool
    ) -> Any:
        handles = {id(unwrapped(each)): each for each in self._handles_in((args, kwargs))}
        # torch turns forward-mode gradients off only in inference mode and in a Function.
        in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
        if in_function and (handles or not self._is_last):
            raise _C.UsageError(FUNCTION_OUTSIDE_LAYERS)
        args = [unwrapped(each) for each in args]
        kwargs = {key: unwrapped(each) for key, each in kwargs.items()}
        watched = {f"its argument {index}": each for index, each in enumerate(args, 1)}
        watched |= {f"its argument {key}": each for key, each in kwargs.items()}
        watched |= context_since(self._context) if is_layer else {}
        contents = Contents(watched, None if self._is_last else handles)
        result = call(*args, **kwargs)
        if changed := contents.first_changed():
            raise _C.UsageError(
                f"{name} changes {changed}, which later stages would not see. "
                + (_FOR_LAYERS if is_layer else "Compute a new tensor instead.")
            )
        if self._is_last:
            return result

        def handle_of(value: Tensor) -> Handle:
            if id(value) in handles:
                return handles[id(value)]
            return self._new_handle(value, value.shape, value.dtype)

        if any(True for _ in tensors_in(result)):
            result = replace_in(result, torch.is_tensor, handle_of)
        self._steps.append((name, _pickled(result)))
        return result

    def _handles_in(self, arguments: object) -> list[Handle]:
        handles = [each for each in tensors_in(arguments) if isinstance(each, Handle)]
        if any(self._handles.get(each.number) is not each for each in handles):
            raise _C.UsageError(
                "The model keeps a tensor from one call to the next, outside its layers. Keep it "
                "in a layer."
            )
        return handles

    def _new_handle(self, value: Tensor | None, shape: torch.Size, dtype: torch.dtype) -> Handle:
        handle = Handle.of(value, self._handles_made, shape, dtype)
        self._handles[handle.number] = handle
        self._handles_made += 1
        return handle

    def _finish(self, output: Any) -> Any:
        """Runs while `forward` still has its variables, which keep the needed handles alive."""
        if any(version_of(self._received.values[n]) != v for n, v in self._versions.items()):
            raise _C.UsageError(
                "The model changes a tensor in place, and a view of that tensor has come from the "
                "previous stage as a separate copy. Compute a new tensor instead."
            )
        if self._is_last:
            return output
        values = {n: each.value for n, each in self._handles.items() if each.value is not None}
        self._sent = Record(
            self._steps,
            [values[n] if n in values else torch.empty(0) for n in range(self._handles_made)],
            set(values),
            _aliased(values) | (self._received.aliased & values.keys()),
        )
        return self._sent


_FOR_LAYERS = (
    "A layer must return all that it computes, so a pipeline keeps no KV cache and collects "
    "nothing from the layers. Turn off use_cache, output_hidden_states, output_attentions and "
    "output_router_logits."
)


def foreign_weight(weight: Part) -> str:
    return (
        f"'{weight.name}' is in part {min(weight.virtual_stages)} of a Pipeline, and cannot be "
        "used outside that part. To use a weight in several parts, tie it to a layer in each."
    )


def _diverged(name: str, recorded: str) -> _C.UsageError:
    return _C.UsageError(
        f"The model's forward has reached {name}, where the previous stage had reached {recorded}. "
        "Outside its layers it must do the same on all stages, so give every rank the same model, "
        "settings and mode."
    )


def _aliased(values: Mapping[int, Tensor]) -> set[int]:
    is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]
    pairs = [
        (a, b)
        for a, b in itertools.combinations(values, 2)
        if values[a] is not values[b] and is_alias(values[a], values[b])
    ]
    return {number for pair in pairs for number in pair}


@functools.cache
def _is_random(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    return isinstance(packet, torch._ops.OpOverloadPacket) and any(
        torch.Tag.nondeterministic_seeded in getattr(packet, each).tags
        for each in packet.overloads()  # type: ignore[no-untyped-call]
    )


def _pickled(result: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(result)
    return file.getvalue()


class _Pickler(pickle.Pickler):
    """Writes a description in place of each handle and each device."""

    def persistent_id(self, obj: Any) -> Any:
        if isinstance(obj, Handle):
            return obj.number, obj.shape, obj.dtype
        return str(obj) if isinstance(obj, torch.device) else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, restore: Callable[[Any], Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._restore = restore

    def persistent_load(self, pid: Any) -> Any:
        return self._restore(pid)
