"""Runs one rank's virtual stages of a model that torch.fx cannot trace. See `_replay`."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from isograd import _C
from isograd._materialize import _slots_of
from isograd._outputs import replace_in
from isograd._replay import Part, Record, Replay, foreign_weight
from isograd._side_effects import Attributes, version_of
from isograd._stand_ins import Elsewhere
from isograd._unwritten import Slot

_UNSET = object()


@dataclass
class _Message:
    """What a virtual stage sends to the next."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    training: bool
    record: Record = field(default_factory=Record)
    #: The module's path and the name of each attribute that the layers so far have set.
    attributes: list[tuple[str, str]] = field(default_factory=list)


class ReplayedStages:
    def __init__(
        self, model: nn.Module, layers: Iterable[tuple[str, nn.Module, int]], count: int
    ) -> None:
        """`layers` has each layer's path, module and virtual stage, out of `count`."""
        self.model, self._count = model, count
        self._device = torch.device("cpu")
        self._layers: dict[nn.Module, Part] = {}
        #: For each virtual stage, the modules in its layers, by path.
        self._inside: list[dict[str, nn.Module]] = [{} for _ in range(count)]
        for path, layer, virtual_stage in layers:
            self._layers.setdefault(layer, Part(path)).virtual_stages.add(virtual_stage)
            self._inside[virtual_stage] |= layer.named_modules(prefix=path)
        in_layers = {module for modules in self._inside for module in modules.values()}
        outside = {path: each for path, each in model.named_modules() if each not in in_layers}
        self._around = {
            path: module for path, module in outside.items() if in_layers & set(module.modules())
        }
        for path, module in self._around.items():
            if module._compiled_call_impl is not None or "_orig_mod" in module._modules:
                raise _C.UsageError(
                    f"{path or 'The model'} is compiled as a whole, but each stage runs only a "
                    "part of it. Call compile() on each of its blocks instead."
                )
        #: The tensors outside the layers, which every virtual stage has.
        self.common: list[Slot] = [
            slot for path, module in outside.items() for slot in _slots_of(module, path)
        ]
        configs = (vars(module).get("config") for module in outside.values())
        self._configs = list({id(each): each for each in configs}.values())
        self._weights: dict[int, Part] = {}
        self._hidden: list[tuple[nn.Module, str, object]] = []

    def keep_only(self, own: Iterable[Tensor]) -> None:
        """Puts stand-ins into the model in place of all tensors but these. Call it before a run."""
        kept = {id(tensor): tensor for tensor in own}
        self._device = next((t.device for t in kept.values() if not t.is_cpu), self._device)
        parts: dict[int, Part] = {}
        slots = {}
        for virtual_stage, modules in enumerate(self._inside):
            for slot in (s for path, module in modules.items() for s in _slots_of(module, path)):
                slots[slot] = slot.tensor
                parts.setdefault(id(slot.tensor), Part(slot.name)).virtual_stages.add(virtual_stage)
        for slot in self.common:
            parts.get(id(slot.tensor), Part("")).virtual_stages.update(range(self._count))
        for slot, tensor in slots.items():
            part = parts[id(tensor)]
            if id(tensor) not in kept:
                stand_in = kept[id(tensor)] = Elsewhere.like(tensor, foreign_weight(part))
                stand_in.stage_device = self._device
            if kept[id(tensor)] is not tensor:
                setattr(slot.module, slot.attribute, kept[id(tensor)])
            self._weights[id(slot.tensor)] = part

    def __call__(self, virtual_stage: int, value: Any) -> Any:
        """`value` is the inputs of the model, or the result of the previous virtual stage."""
        message: _Message = value if virtual_stage > 0 else self._first_message(value)
        if message.training != self.model.training:
            raise _C.UsageError(
                "The stages are in different modes. Call train() or eval() on every rank."
            )
        is_last = virtual_stage == self._count - 1
        self._hide(message.attributes, self._inside[virtual_stage])
        of_layers = Attributes({} if is_last else self._inside[virtual_stage])
        grad_enabled = torch.is_grad_enabled()
        with (
            # Only ordinary tensors show whether they have changed in place.
            torch.inference_mode(False),
            torch.set_grad_enabled(grad_enabled),
            self._without_cache(),
            self._keeping_no_state(),
        ):
            # The next stage must get the inputs as they were, whatever the model does to them.
            args, kwargs = replace_in((message.args, message.kwargs), torch.is_tensor, torch.clone)
            result = Replay(
                self._layers,
                self._weights,
                virtual_stage,
                self._device,
                message.record,
                is_last=is_last,
            ).run(lambda: self.model(*args, **kwargs))
        if is_last:
            return result
        attributes = [*message.attributes, *of_layers.changed()]
        return _Message(message.args, message.kwargs, message.training, result, attributes)

    def _first_message(self, inputs: Any) -> _Message:
        if isinstance(inputs, Mapping):
            return _Message((), dict(inputs), self.model.training)
        return _Message(inputs if isinstance(inputs, tuple) else (inputs,), {}, self.model.training)

    def _hide(self, attributes: list[tuple[str, str]], own: Mapping[str, nn.Module]) -> None:
        """Makes the use of what earlier stages' layers have stored an error, also in the loss."""
        while self._hidden:
            module, name, value = self._hidden.pop()
            vars(module)[name] = value
            if value is _UNSET:
                del vars(module)[name]
        for path, name in attributes:
            module = self.model.get_submodule(path)
            if module not in own.values():
                self._hidden.append((module, name, vars(module).get(name, _UNSET)))
                vars(module)[name] = Elsewhere.like(
                    torch.empty(()),
                    f"'{path}.{name}' is set by a layer of an earlier stage, so this stage does "
                    "not have it. Return such a value, a side loss for example, from the layer.",
                )

    @contextlib.contextmanager
    def _without_cache(self) -> Iterator[None]:
        """The models of transformers fill a KV cache by default, even in training."""
        caching = [config for config in self._configs if getattr(config, "use_cache", None) is True]
        try:
            for config in caching:
                config.use_cache = False
            yield
        finally:
            for config in caching:
                config.use_cache = True

    @contextlib.contextmanager
    def _keeping_no_state(self) -> Iterator[None]:
        """Each virtual stage runs another amount of the code outside the layers."""
        attributes = Attributes(self._around)
        before = [(slot, slot.tensor, version_of(slot.tensor)) for slot in self.common]
        yield
        changed = [f"{path}.{name}".removeprefix(".") for path, name in attributes.changed()]
        for slot, tensor, version in before:
            # A rotary embedding may replace its frequencies, from the inputs alone.
            is_saved = slot.attribute not in slot.module._non_persistent_buffers_set
            if version_of(tensor) != version or (is_saved and slot.tensor is not tensor):
                changed.append(slot.name)
        if changed:
            raise _C.UsageError(
                f"The model changes '{changed[0]}' outside its layers, so the stages would "
                "disagree about it. Keep such state in a layer."
            )
