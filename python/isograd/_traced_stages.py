"""Cuts a traced model's graphs into virtual stages, and runs those of one rank."""

import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import fx, nn

from isograd import _C
from isograd._tracing import Mode, Trace, as_target


class TracedStages(nn.Module):
    """This rank's virtual stages of a traced model, with a graph for each of the model's modes."""

    def __init__(
        self, model: nn.Module, modes: Sequence[Mode], graphs: Sequence[Mapping[int, fx.Graph]]
    ) -> None:
        """`graphs` has, for each mode, the graph of each of this rank's virtual stages."""
        super().__init__()
        self._modes = modes
        self._graphs = nn.ModuleDict(
            {
                f"{index}_{virtual_stage}": fx.GraphModule(model, graph)
                for index, own in enumerate(graphs)
                for virtual_stage, graph in own.items()
            }
        )
        # The modules whose flags choose the mode. Weak, since they hold other stages' weights.
        read = {path: model.get_submodule(path) for mode in modes for path in mode.training}
        self._read = {path: weakref.ref(module) for path, module in read.items()}
        self._flags = {path: module.training for path, module in read.items()}

    def train(self, mode: bool = True) -> "TracedStages":
        self._flags = dict.fromkeys(self._flags, mode)
        for reference in self._read.values():
            if (module := reference()) is not None:
                module.training = mode
        return super().train(mode)

    def current_mode(self, *, grad_enabled: bool) -> int:
        """The index of the mode that the model is in."""
        for path, reference in self._read.items():
            if (module := reference()) is not None:
                self._flags[path] = module.training
        for index, mode in enumerate(self._modes):
            if mode.covers(grad_enabled, self._flags):
                if mode.problem is not None:
                    raise _C.UsageError(mode.problem)
                return index
        raise _C.UsageError(
            f"The model was not traced with the training flags {self._flags}. Call train() or "
            "eval() on the whole pipeline, or set such a mixture before you make the pipeline."
        )

    def forward(self, mode: int, virtual_stage: int, value: Any) -> Any:
        """`value` is the inputs of the model, or the result of the previous virtual stage."""
        graph = self._graphs[f"{mode}_{virtual_stage}"]
        if virtual_stage > 0:
            senders_mode, *live = value
            if senders_mode != mode:
                raise _C.UsageError(
                    "The stages are in different modes. Call train() or eval() on every rank."
                )
            return graph(*live)
        if isinstance(value, tuple):
            return graph(*value)
        return graph(**value) if isinstance(value, Mapping) else graph(value)


def graph_of(
    virtual_stage: int, count: int, mode: int, trace: Trace, homes: Mapping[fx.Node, int]
) -> fx.Graph:
    """The graph of one of `count` virtual stages. `homes` has the virtual stage of each node.

    Its inputs and outputs are the values that cross its two cuts. The outputs start with `mode`.
    """

    def live_into(later: int) -> list[fx.Node]:
        return [
            node
            for node, home in homes.items()
            if home < later
            and node.op != "get_attr"
            and any(homes[user] >= later for user in node.users)
        ]

    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}

    def copy_in_block(node: fx.Node) -> fx.Node:
        args, kwargs = fx.map_arg(node.args, copy_of), fx.map_arg(node.kwargs, copy_of)
        run = trace.blocks[node].run
        if callable(node.target):
            return graph.call_function(as_target(partial(run, node.target)), args, kwargs)
        if node.op == "call_module":
            callee = graph.get_attr(node.target)
        else:
            callee, args = graph.call_function(getattr, (args[0], node.target)), args[1:]
        return graph.call_function(as_target(run), (callee, *args), kwargs)

    def copy_of(node: fx.Node) -> fx.Node:
        # Each virtual stage fetches the weights that it uses.
        if node not in copies:
            in_block = node in trace.blocks
            copies[node] = copy_in_block(node) if in_block else graph.node_copy(node, copy_of)
        return copies[node]

    if virtual_stage > 0:
        copies |= {node: graph.placeholder(f"in_{node.name}") for node in live_into(virtual_stage)}
    for node, home in homes.items():
        if home == virtual_stage and node.op != "get_attr":
            copy_of(node)
    if virtual_stage < count - 1:
        graph.output((mode, *(copies[node] for node in live_into(virtual_stage + 1))))
    return graph
