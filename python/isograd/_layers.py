"""Lists a model's layers, in the order in which it is expected to call them, without running it.

A layer is a repeated block, or an outermost module that has weights and no block in it. The order
is a guess. A replayed model checks it in every call.
"""

import ast
import inspect
import textwrap
from collections.abc import Collection, Iterator

from torch import nn

from isograd._blocks import is_called, repeated_blocks


def layers_of(model: nn.Module) -> dict[str, nn.Module]:
    """By path. Empty if the model has no repeated blocks."""
    blocks = set(repeated_blocks(model))
    return dict(_layers_in(model, "", blocks)) if blocks else {}


def _layers_in(
    parent: nn.Module, prefix: str, blocks: Collection[nn.Module]
) -> Iterator[tuple[str, nn.Module]]:
    for name, child in _children_in_order(parent):
        has_blocks = any(each in blocks for each in child.modules())
        if child not in blocks and (has_blocks or not is_called(child)):
            yield from _layers_in(child, f"{prefix}{name}.", blocks)
        elif child.state_dict(keep_vars=True):
            yield prefix + name, child


def _children_in_order(parent: nn.Module) -> list[tuple[str, nn.Module]]:
    """Sorts the children that `forward` names, and leaves the others in place.

    A child's place is that of its first call, or else, as for a list, of its last mention. The
    order of registration is not enough: OPT registers its final norm before its blocks, and BART
    its first norm after them.
    """
    children = {name: child for name, child in parent._modules.items() if child is not None}
    try:
        source = ast.parse(textwrap.dedent(inspect.getsource(type(parent).forward)))
    except (OSError, TypeError, SyntaxError):
        return list(children.items())
    mentions = list(enumerate(_attributes_of_self(source)))
    places = {name: index for index, (name, _) in mentions}
    places |= {name: index for index, (name, is_call) in reversed(mentions) if is_call}
    named = iter(sorted(children.keys() & places.keys(), key=places.__getitem__))
    names = [next(named) if name in places else name for name in children]
    return [(name, children[name]) for name in names]


def _attributes_of_self(node: ast.AST, *, is_callee: bool = False) -> Iterator[tuple[str, bool]]:
    """Each name, and whether it is called there. A call comes after its arguments."""
    match node:
        case ast.Attribute(value=ast.Name(id="self")):
            yield node.attr, is_callee
        case ast.Call():
            for part in (*node.args, *node.keywords, node.func):
                yield from _attributes_of_self(part, is_callee=part is node.func)
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _attributes_of_self(child)
