"""Cuts a model into the virtual stages of a pipeline, and builds those of one rank."""

import gc
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn

from isograd import _C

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
    #: For a traced model: each virtual stage's graph. The first takes the arguments of `forward`.
    graphs: list[fx.GraphModule] = field(default_factory=list)
    #: The buffers that `state_dict` leaves out.
    transient: set[str] = field(default_factory=set)


def split(
    model: Any, topology: _C.PipelineTopology, balance: Sequence[int], split_at: Sequence[str]
) -> SplitModel:
    """Local. Gives each layer a virtual stage. Traces the model unless it is a chain of layers."""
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
        return _split_traced(model, topology, balance, split_at)
    if not isinstance(model, Iterable):
        raise _C.UsageError(f"Pipeline takes a module or a list of layers, not {model!r}.")
    return _split_chain(
        [(str(i), each) for i, each in enumerate(model)], topology, balance, split_at
    )


def build(components: Iterable[Component]) -> None:
    """Runs the factories of these components, and notes which parameters they borrow."""
    waiting = [component for component in components if component.factory is not None]
    if not waiting:
        return
    earlier = {id(each): each for each in gc.get_objects() if issubclass(type(each), nn.Parameter)}
    for component in waiting:
        assert component.factory is not None
        component.owner = component.factory()
        if not isinstance(component.owner, nn.Module):
            raise _C.UsageError(f"The factory of layer {component.path} gave {component.owner!r}.")
        component.borrowed = [each for each in component.owner.parameters() if id(each) in earlier]
        # A later factory that reuses one of these counts as borrowing it, because another split
        # could put that factory on another rank.
        earlier.update((id(each), each) for each in component.owner.parameters())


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


class _Tracer(fx.Tracer):
    """Traces only into modules that contain a cut, so that the others may run any Python."""

    proxy_buffer_attributes = True

    def __init__(self, cuts: Sequence[str]) -> None:
        super().__init__()
        self._cuts = cuts

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return not any(cut.startswith(f"{module_qualified_name}.") for cut in self._cuts)


def _split_traced(
    model: nn.Module, topology: _C.PipelineTopology, balance: Sequence[int], at: Sequence[str]
) -> SplitModel:
    state = model.state_dict(keep_vars=True)
    try:
        traced = fx.GraphModule(model, _Tracer(at).trace(model))
    except Exception as error:
        raise _C.UsageError(
            f"torch.fx cannot trace {type(model).__name__}: {error}. Give Pipeline a Sequential or "
            "a list of its layers."
        ) from error
    nodes = list(traced.graph.nodes)
    calls = {
        node: Component(node.target, 0, model.get_submodule(node.target))
        for node in nodes
        if node.op == "call_module"
    }
    _assign(list(calls.values()), topology, balance, at)
    virtual_stages, virtual_stage = {}, 0
    for node in nodes:
        virtual_stage = virtual_stages[node] = (
            calls[node].virtual_stage if node in calls else virtual_stage
        )

    components = list(calls.values())
    graphs = []
    for virtual_stage in range(topology.virtual_stages):
        graph = _graph_of(virtual_stage, virtual_stages, topology.virtual_stages)
        graphs.append(fx.GraphModule(traced, graph))
        for node in graph.find_nodes(op="get_attr"):
            owner = _attribute(traced, node.target)
            if isinstance(owner, Owner):
                components.append(Component(node.target, virtual_stage, owner))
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
    transient = {p.path for p in components if isinstance(p.owner, torch.Tensor)} - state.keys()
    return SplitModel(components, graphs, transient)


def _graph_of(virtual_stage: int, virtual_stages: dict[fx.Node, int], count: int) -> fx.Graph:
    """One virtual stage's graph. Its inputs and outputs are the values that cross its two cuts."""

    def live_into(later: int) -> list[fx.Node]:
        return [
            node
            for node, home in virtual_stages.items()
            if home < later
            and node.op != "get_attr"
            and any(virtual_stages[user] >= later for user in node.users)
        ]

    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}

    def copy_of(node: fx.Node) -> fx.Node:
        # Each virtual stage fetches the weights that it uses.
        if node not in copies:
            copies[node] = graph.node_copy(node, copy_of)
        return copies[node]

    if virtual_stage > 0:
        copies |= {node: graph.placeholder(f"in_{node.name}") for node in live_into(virtual_stage)}
    for node, home in virtual_stages.items():
        if home == virtual_stage and node.op != "get_attr":
            copy_of(node)
    if virtual_stage < count - 1:
        graph.output(tuple(copies[node] for node in live_into(virtual_stage + 1)))
    return graph


def _attribute(module: nn.Module, path: str) -> Any:
    parent, _, name = path.rpartition(".")
    return getattr(module.get_submodule(parent), name)


def _place(path: str, order: dict[str, int]) -> int:
    inside = (index for name, index in order.items() if f"{name}.".startswith(f"{path}."))
    return next(inside, len(order))
