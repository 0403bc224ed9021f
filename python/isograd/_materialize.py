"""Gives a model on the meta device its values, and shards each unit once it has them.

A unit is a module in `shard_parameters`.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection

import torch
from torch import nn

from isograd import _C

Initializer = Callable[[nn.Module], object]


def materialize(
    model: nn.Module,
    units: Collection[nn.Module],
    device: torch.device,
    initialize: Initializer | None,
    impl: _C.ShardedOptimizerImpl,
) -> None:
    """Collective. Visits children before their parents, the order in which constructors end."""
    paths = {module: path for path, module in reversed(list(model.named_modules()))}
    empty = [module for module in paths if _meta_tensors(module)]
    if not empty:
        return
    if initialize is None:
        for module in empty:
            if _reset_of(module) is None:
                raise _C.UsageError(
                    f"{paths[module] or 'The model'} ({type(module).__name__}) has tensors on the "
                    "meta device and no reset_parameters. Pass an `initialize` function."
                )
    uses: dict[torch.Tensor, int] = defaultdict(int)
    for _, parameter in model.named_parameters(remove_duplicate=False):
        uses[parameter] += 1
    pending = set(empty)

    def visit(module: nn.Module) -> None:
        if module in pending:
            pending.remove(module)
            for tensor in _meta_tensors(module):
                _give_memory(tensor, device)
            with torch.no_grad():
                initialize(module) if initialize else _reset_of(module)()  # type: ignore[misc]
        if module in units:
            # A tied parameter may yet be initialised through another module.
            tied = {name for name, parameter in module.named_parameters() if uses[parameter] > 1}
            _C.shard_weights(module, tied, paths[module], impl)

    model.apply(visit)


def _meta_tensors(module: nn.Module) -> list[torch.Tensor]:
    own = itertools.chain(module.parameters(recurse=False), module.buffers(recurse=False))
    return [tensor for tensor in own if tensor.is_meta]


def _reset_of(module: nn.Module) -> Callable[[], object] | None:
    return getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None))


def _give_memory(tensor: torch.Tensor, device: torch.device) -> None:
    """Replaces a meta tensor's contents in place, because optimizers and modules hold it."""
    real = torch.zeros_like(tensor, device=device)
    if isinstance(tensor, nn.Parameter):
        real = nn.Parameter(real, tensor.requires_grad)
    vars(real).update(vars(tensor))
    torch.utils.swap_tensors(tensor, real)  # type: ignore[no-untyped-call]
