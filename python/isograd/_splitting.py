"""Cuts a model into the virtual stages of a pipeline, and builds those of one rank."""

import copy
import gc
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn

from isograd import _C
from isograd._layers import layers_of
from isograd._replayed_stages import ReplayedStages
from isograd._stand_ins import Elsewhere
from isograd._traced_stages import TracedStages, graph_of
from isograd._tracing import Trace, UntraceableError, trace_modes

Factory = Callable[[], nn.Module]
Owner = nn.Module | torch.Tensor


@dataclass
class Component:
    """A module or tensor of the model, under one of its names, and the virtual stage using it."""

    path: str
    virtual_stage: int
    owner: Owner | None
    factory: Factory | None = None
    #: Set once a factory has run: the parameters that it has not made itself.
    borrowed: list[torch.Tensor] | None = None

    def own_tensors(self) -> list[torch.Tensor]:
        if isinstance(self.owner, nn.Module):
            return [*self.owner.parameters(), *self.owner.buffers()]
        return [] if self.owner is None else [self.owner]

    def tensors(self) -> _C.LayerTensors | None:
        if isinstance(self.owner, nn.Module):
            parameters = self.owner.named_parameters(self.path, remove_duplicate=False)
            buffers = self.owner.named_buffers(self.path, remove_duplicate=False)
            return _C.LayerTensors(list(parameters), list(buffers), self.borrowed)
        if self.owner is None:
            return None
        named = [(self.path, self.owner)]
        lists = (named, []) if isinstance(self.owner, nn.Parameter) else ([], named)
        return _C.LayerTensors(*lists, None)


@dataclass
class SplitModel:
    components: list[Component]
    #: None unless the model has been traced.
    traced: TracedStages | None = None
    #: The buffers that `state_dict` leaves out.
    transient: set[str] = field(default_factory=set)
    #: None unless the model's own `forward` is replayed.
    replayed: ReplayedStages | None = None


def split(
    model: Any, topology: _C.PipelineTopology, balance: Sequence[int], split_at: Sequence[str]
) -> SplitModel:
    """Local. Gives each layer a virtual stage."""
    if isinstance(model, nn.Module) and any(isinstance(p, Elsewhere) for p in model.parameters()):
        raise _C.UsageError(
            "An earlier Pipeline has split this model, and dropped the other stages' weights. Make "
            "the model again."
        )
    if balance and split_at:
        raise _C.UsageError("Give Pipeline either balance or split_at.")
    if split_at and len(split_at) != topology.virtual_stages - 1:
        raise _C.UsageError(
            f"The pipeline has {topology.virtual_stages} parts, so split_at needs "
            f"{topology.virtual_stages - 1} names, but has {len(split_at)}."
        )
    if isinstance(model, nn.Sequential) and type(model).forward is nn.Sequential.forward:
        layers = list(model._modules.items())
        is_chain = not (model._parameters or model._buffers)
        if is_chain and set(split_at) <= model._modules.keys():
            return _split_chain(layers, topology, balance, split_at)
    if isinstance(model, nn.Module) and not isinstance(model, nn.ModuleList):
        return _split_module(model, topology, balance, split_at)
    if not isinstance(model, Iterable):
        raise _C.UsageError(f"Pipeline takes a module or a list of layers, not {model!r}.")
    return _split_chain(
        [(str(i), each) for i, each in enumerate(model)], topology, balance, split_at
    )


def without_weights(model: Any) -> nn.Module | None:
    """For a model that `huggingface.save_pretrained` can write, a copy on the meta device."""
    if not (isinstance(model, nn.Module) and hasattr(model, "save_pretrained")):
        return None
    problem = "This copy of a Pipeline's model has no weights."
    tensors = (*model.parameters(), *model.buffers())
    return copy.deepcopy(model, {id(each): Elsewhere.like(each, problem) for each in tensors})


def build(components: Iterable[Component]) -> None:
    """Runs the factories of these components, and notes which parameters they borrow."""
    waiting = [component for component in components if component.factory is not None]
    if not waiting:
        return
    earlier = _listed_parameters()
    for component in waiting:
        assert component.factory is not None
        component.owner = component.factory()
        if not isinstance(component.owner, nn.Module):
            raise _C.UsageError(f"The factory of layer {component.path} gave {component.owner!r}.")
    # Neither list has the parameters from before a call of `gc.freeze`.
    new = _listed_parameters().keys() - earlier.keys()
    for component in waiting:
        assert isinstance(component.owner, nn.Module)
        component.borrowed = [each for each in component.owner.parameters() if id(each) not in new]
        # A later factory that reuses one of these counts as borrowing it, because another split
        # could put that factory on another rank.
        new -= {id(each) for each in component.owner.parameters()}


def _listed_parameters() -> dict[int, object]:
    return {id(each): each for each in gc.get_objects() if issubclass(type(each), nn.Parameter)}


def _split_chain(
    layers: list[tuple[str, Any]],
    topology: _C.PipelineTopology,
    balance: Sequence[int],
    at: Sequence[str],
) -> SplitModel:
    components = []
    for path, layer in layers:
        if not callable(layer):
            raise _C.UsageError(f"Layer {path} is {layer!r}, but must be a module or make one.")
        is_module = isinstance(layer, nn.Module)
        components.append(
            Component(path, 0, layer) if is_module else Component(path, 0, None, layer)
        )
    _assign(components, topology, balance, at)
    return SplitModel(components)


def _assign(
    layers: list[Component],
    topology: _C.PipelineTopology,
    balance: Sequence[int],
    at: Sequence[str],
) -> None:
    """Sets the virtual stage of each of `layers`, which are in the order of their calls."""
    if at:
        starts = []
        for name in at:
            inside = (f"{component.path}.".startswith(f"{name}.") for component in layers)
            starts.append(next((index for index, found in enumerate(inside) if found), -1))
        balance = [b - a for a, b in zip([0, *starts], [*starts, len(layers)], strict=True)]
        if min(balance) < 1:
            raise _C.UsageError(
                f"split_at is {list(at)}, but must name modules that the model calls, after its "
                "first one and in their order."
            )
    for component, virtual_stage in zip(
        layers, topology.assign([component.tensors() for component in layers], balance), strict=True
    ):
        component.virtual_stage = virtual_stage


def _split_module(
    model: nn.Module, topology: _C.PipelineTopology, balance: Sequence[int], at: Sequence[str]
) -> SplitModel:
    """Replays a model with repeated blocks if tracing fails, or finds too few layers."""
    state = model.state_dict(keep_vars=True)
    try:
        traces = trace_modes(model, at)
    except UntraceableError as error:
        if not (layers := layers_of(model)):
            raise _C.UsageError(*error.args) from error.__cause__
    else:
        calls = sum(node.op == "call_module" for node in traces[0].nodes)
        if calls >= topology.virtual_stages or not (layers := layers_of(model)):
            return _split_traced(model, state, traces, topology, balance, at)
    components = [Component(path, 0, layer) for path, layer in layers.items()]
    _assign(components, topology, balance, at)
    return _split_replayed(model, state, components, topology.virtual_stages)


def _split_replayed(
    model: nn.Module, state: dict[str, Any], layers: list[Component], count: int
) -> SplitModel:
    replayed = ReplayedStages(
        model,
        [(each.path, model.get_submodule(each.path), each.virtual_stage) for each in layers],
        count,
    )
    components = layers + [
        Component(slot.name, virtual_stage, slot.tensor)
        for slot in replayed.common
        for virtual_stage in range(count)
    ]
    covered = tuple(f"{component.path}." for component in components)
    if lost := [name for name in state if not f"{name}.".startswith(covered)]:
        raise _C.UsageError(
            f"'{lost[0]}' in the model's state_dict is outside its layers, and is neither a "
            "parameter nor a buffer. Keep it in a layer."
        )
    order = {name: index for index, name in enumerate(state)}
    components.sort(key=lambda component: _place(component.path, order))
    transient = {slot.name for slot in replayed.common} - state.keys()
    return SplitModel(components, None, transient, replayed)


def _split_traced(
    model: nn.Module,
    state: dict[str, Any],
    traces: Sequence[Trace],
    topology: _C.PipelineTopology,
    balance: Sequence[int],
    at: Sequence[str],
) -> SplitModel:
    calls = [
        Component(str(node.target), 0, model.get_submodule(str(node.target)))
        for node in traces[0].nodes
        if node.op == "call_module"
    ]
    _assign(calls, topology, balance, at)

    count = topology.virtual_stages
    used: dict[tuple[str, int], Component] = {}
    own_graphs: list[dict[int, fx.Graph]] = [{} for _ in traces]
    for mode, trace in enumerate(traces):
        homes = _homes(trace.nodes, calls, count)
        for virtual_stage in range(count if trace.nodes else 0):
            graph = graph_of(virtual_stage, count, mode, trace, homes)
            if virtual_stage % topology.stages == topology.stage:
                own_graphs[mode][virtual_stage] = graph
            for node in graph.nodes:
                if node.op in ("call_module", "get_attr"):
                    owner = _attribute(model, node.target)
                    if isinstance(owner, Owner):
                        key = node.target, virtual_stage
                        used[key] = Component(*key, owner)
    components = sorted(used.values(), key=lambda component: component.virtual_stage)
    # The first virtual stage keeps the unused tensors, so that a checkpoint has the whole model.
    covered = tuple(f"{component.path}." for component in components)
    users = {
        id(each): component.virtual_stage
        for component in components[::-1]
        for each in component.own_tensors()
    }
    for name, tensor in state.items():
        if isinstance(tensor, torch.Tensor) and not f"{name}.".startswith(covered):
            components.append(Component(name, users.get(id(tensor), 0), tensor))
    # Names then come in the model's order.
    order = {name: index for index, name in enumerate(state)}
    components.sort(key=lambda component: _place(component.path, order))
    traced = TracedStages(model, [trace.mode for trace in traces], own_graphs)
    transient = {p.path for p in components if isinstance(p.owner, torch.Tensor)} - state.keys()
    return SplitModel(components, traced, transient)


def _homes(nodes: Sequence[fx.Node], calls: Sequence[Component], count: int) -> dict[fx.Node, int]:
    """The virtual stage of each node, in any mode. `calls` are those of the first mode.

    A module runs where it does in the first mode, unless this mode has already passed that virtual
    stage. Its weights are then shared between the two.
    """
    planned: dict[Any, list[int]] = {}
    for call in calls:
        planned.setdefault(call.path, []).append(call.virtual_stage)
    homes, home = {}, 0
    for node in nodes:
        if node.op == "call_module" and planned.get(node.target):
            home = max(home, planned[node.target].pop(0))
        homes[node] = count - 1 if node.op == "output" else home
    return homes


def _attribute(module: nn.Module, path: str) -> Any:
    parent, _, name = path.rpartition(".")
    return getattr(module.get_submodule(parent), name)


def _place(path: str, order: dict[str, int]) -> int:
    inside = (index for name, index in order.items() if f"{name}.".startswith(f"{path}."))
    return next(inside, len(order))
