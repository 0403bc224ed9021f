"""What torch's `get_state_dict` and `set_state_dict` need of a sharded optimizer.

They are collective, but call only the local `state_dict`. And they take an empty `state` for a new
optimizer, which they then step once on zero gradients, to have a state to load into.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from isograd._group_settings import copied, settings_of

if TYPE_CHECKING:
    from isograd._sharded_optimizer import ShardedOptimizer

MODULE = "torch.distributed.checkpoint.state_dict"
#: A framework's wrapper of the optimizer may lie between that module and the optimizer.
DEPTH = 2


class StateNames(dict[Tensor, dict[str, Any]]):
    """Stands for `optimizer.state`. It is true, so that torch makes no step of its own."""

    def __init__(self, optimizer: "ShardedOptimizer") -> None:
        super().__init__()
        self._optimizer = optimizer

    def __bool__(self) -> bool:
        return True

    def __missing__(self, parameter: Tensor) -> dict[str, Any]:
        """torch reads the names of a parameter's state to find them in a flattened state."""
        sample = torch.empty((2,) * parameter.dim(), dtype=parameter.dtype, device="meta")
        return first_state(self._optimizer, parameter, sample)


def first_state(
    optimizer: "ShardedOptimizer", parameter: Tensor, like: Tensor | None = None
) -> dict[str, Any]:
    """Local. What torch's step on zero gradients leaves in a plain optimizer, on the CPU."""
    like = parameter if like is None else like
    # The owner of 16-bit weights has a float32 master copy, and state to match.
    dtype = torch.promote_types(like.dtype, torch.float32)
    twin = nn.Parameter(torch.zeros(like.shape, dtype=dtype, device="cpu"))
    twin.grad = torch.zeros_like(twin)
    recipe = optimizer._recipe
    index, group = next(
        (index, group)
        for index, group in enumerate(optimizer.param_groups)
        if any(each is parameter for each in group["params"])
    )
    sample = recipe.sample_group(index, group, [twin])
    plain = recipe.optimizer_class([sample | copied(settings_of(sample))], **recipe.arguments)
    plain.step()
    state = dict(plain.state[twin])
    if dtype != like.dtype:
        # If nothing is loaded over the NaNs, the optimizer takes the weights for its master copy.
        state["master_weights"] = torch.full_like(twin, torch.nan, requires_grad=False)
    return state
