"""Cuts a model into the parts of a pipeline, and builds those of one rank."""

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
class Piece:
    """A module or tensor of the model, under one of its names, with the part that uses it."""

    path: str
    part: int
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
class Split:
    pieces: list[Piece]
    #: For a traced model: the function of each part. The first takes the arguments of `forward`.
    graphs: list[fx.GraphModule] = field(default_factory=list)
    #: The buffers that `state_dict` leaves out.
    transient: set[str] = field(default_factory=set)


def split(model: Any, layout: _C.Layout, balance: Sequence[int], split_at: Sequence[str]) -> Split:
    """Local."""
    if balance and split_at:
        raise _C.UsageError("Give Pipeline either balance or split_at.")
    if split_at and len(split_at) != layout.parts - 1:
        raise _C.UsageError(
            f"The pipeline has {layout.parts} parts, so split_at needs {layout.parts - 1} names, "
            f"but has {len(split_at)}."
        )
    if isinstance(model, nn.Sequential) and type(model).forward is nn.Sequential.forward:
        layers = list(model._modules.items())
        is_chain = not (model._parameters or model._buffers)
        if is_chain and set(split_at) <= model._modules.keys():
            return _split_chain(layers, layout, balance, split_at)
    if isinstance(model, nn.Module) and not isinstance(model, nn.ModuleList):
        return _split_traced(model, layout, balance, split_at)
    if not isinstance(model, Iterable):
        raise _C.UsageError(f"Pipeline takes a module or a list of layers, not {model!r}.")
    return _split_chain([(str(i), each) for i, each in enumerate(model)], layout, balance, split_at)


def build(pieces: Iterable[Piece]) -> None:
    """Runs their factories."""
    waiting = [piece for piece in pieces if piece.factory is not None]
    if not waiting:
        return
    earlier = {id(each): each for each in gc.get_objects() if issubclass(type(each), nn.Parameter)}
    for piece in waiting:
        assert piece.factory is not None
        piece.owner = piece.factory()
        if not isinstance(piece.owner, nn.Module):
            raise _C.UsageError(f"The factory of layer {piece.path} gave {piece.owner!r}.")
        piece.borrowed = [each for each in piece.owner.parameters() if id(each) in earlier]
        # Under another split, a later factory that takes one of these would be on another rank.
        earlier.update((id(each), each) for each in piece.owner.parameters())


def _split_chain(
    layers: list[tuple[str, Any]], layout: _C.Layout, balance: Sequence[int], at: Sequence[str]
) -> Split:
    pieces = []
    for path, layer in layers:
        if not callable(layer):
            raise _C.UsageError(f"Layer {path} is {layer!r}, but must be a module or make one.")
        is_module = isinstance(layer, nn.Module)
        pieces.append(Piece(path, 0, layer) if is_module else Piece(path, 0, None, layer))
    _assign(pieces, layout, balance, at)
    return Split(pieces)


def _assign(
    layers: list[Piece], layout: _C.Layout, balance: Sequence[int], at: Sequence[str]
) -> None:
    """`layers` are in the order of their calls."""
    if at:
        starts = []
        for name in at:
            inside = (f"{piece.path}.".startswith(f"{name}.") for piece in layers)
            starts.append(next((index for index, found in enumerate(inside) if found), -1))
        balance = [b - a for a, b in zip([0, *starts], [*starts, len(layers)], strict=True)]
        if min(balance) < 1:
            raise _C.UsageError(
                f"split_at is {list(at)}, but must name modules that the model calls, after its "
                "first one and in their order."
            )
    for piece, part in zip(
        layers, layout.assign([piece.tensors() for piece in layers], balance), strict=True
    ):
        piece.part = part


class _Tracer(fx.Tracer):
    """Enters only the modules around the cuts, so that the others may run any Python."""

    proxy_buffer_attributes = True

    def __init__(self, cuts: Sequence[str]) -> None:
        super().__init__()
        self._cuts = cuts

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return not any(cut.startswith(f"{module_qualified_name}.") for cut in self._cuts)


def _split_traced(
    model: nn.Module, layout: _C.Layout, balance: Sequence[int], at: Sequence[str]
) -> Split:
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
        node: Piece(node.target, 0, model.get_submodule(node.target))
        for node in nodes
        if node.op == "call_module"
    }
    _assign(list(calls.values()), layout, balance, at)
    parts, part = {}, 0
    for node in nodes:
        part = parts[node] = calls[node].part if node in calls else part

    pieces = list(calls.values())
    graphs = []
    for part in range(layout.parts):
        graph = _graph_of(part, parts, layout.parts)
        graphs.append(fx.GraphModule(traced, graph))
        for node in graph.find_nodes(op="get_attr"):
            owner = _attribute(traced, node.target)
            if isinstance(owner, Owner):
                pieces.append(Piece(node.target, part, owner))
    # The first part keeps what no part uses, so that a checkpoint has all of the model.
    covered = tuple(f"{piece.path}." for piece in pieces)
    users = {id(each): piece.part for piece in pieces[::-1] for each in piece.own_tensors()}
    for name, tensor in state.items():
        if isinstance(tensor, torch.Tensor) and not f"{name}.".startswith(covered):
            pieces.append(Piece(name, users.get(id(tensor), 0), tensor))
    # Names then come in the model's order.
    order = {name: index for index, name in enumerate(state)}
    pieces.sort(key=lambda piece: _place(piece.path, order))
    transient = {p.path for p in pieces if isinstance(p.owner, torch.Tensor)} - state.keys()
    return Split(pieces, graphs, transient)


def _graph_of(part: int, parts: dict[fx.Node, int], count: int) -> fx.Graph:
    """Takes and returns a tuple of the values that later parts need, except at the model's ends."""

    def live_into(later: int) -> list[fx.Node]:
        return [
            node
            for node, home in parts.items()
            if home < later
            and node.op != "get_attr"
            and any(parts[user] >= later for user in node.users)
        ]

    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}

    def copy_of(node: fx.Node) -> fx.Node:
        # Each part fetches the weights that it uses.
        if node not in copies:
            copies[node] = graph.node_copy(node, copy_of)
        return copies[node]

    if part > 0:
        copies |= {node: graph.placeholder(f"in_{node.name}") for node in live_into(part)}
    for node, home in parts.items():
        if home == part and node.op != "get_attr":
            copy_of(node)
    if part < count - 1:
        graph.output(tuple(copies[node] for node in live_into(part + 1)))
    return graph


def _attribute(module: nn.Module, path: str) -> Any:
    parent, _, name = path.rpartition(".")
    return getattr(module.get_submodule(parent), name)


def _place(path: str, order: dict[str, int]) -> int:
    inside = (index for name, index in order.items() if f"{name}.".startswith(f"{path}."))
    return next(inside, len(order))
