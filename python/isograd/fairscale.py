"""FairScale 0.4.13's `OSS` and `ShardedDataParallel`, on isograd's sharding.

The arguments that tune FairScale's own buffers and compression are accepted and have no effect.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import SGD, Optimizer
from torch.optim.optimizer import ParamsT

from isograd import _C, _sharded_data_parallel
from isograd._sharded_optimizer import ShardedOptimizer

__all__ = ["OSS", "ShardedDataParallel"]


class OSS(ShardedOptimizer):
    """A `ShardedOptimizer` with FairScale's arguments and methods."""

    def __init__(
        self,
        params: ParamsT,
        optim: type[Optimizer] = SGD,
        group: dist.ProcessGroup | None = None,
        broadcast_buffer_size: int = -1,
        broadcast_fp16: bool = False,
        force_broadcast_object: bool = False,
        **default: Any,
    ) -> None:
        super().__init__(params, optim, group, **default)
        self.group = self.process_group
        self.world_size = self.group.size()
        self.rank = self.group.rank()
        self.global_rank = dist.get_global_rank(self.group, self.rank)

    def partition_parameters(self) -> list[list[dict[str, Any]]]:
        """For each rank, the parameter groups, with only the parameters that it owns a part of."""
        impl = self._ready_impl()
        return [
            [
                group | {"params": [p for p in group["params"] if rank in range(*impl.owners(p))]}
                for group in self.param_groups
            ]
            for rank in range(self.world_size)
        ]

    def clip_grad_norm(
        self,
        max_norm: float,
        norm_type: float = 2.0,
        filter_params_fn: Callable[[Any], Iterable[torch.Tensor]] | None = None,
    ) -> torch.Tensor:
        """Collective over all ranks of the job: the norm spans the optimizers of other groups.

        `filter_params_fn` chooses the parameters that count for the norm. All are scaled.
        """
        counted = list(filter_params_fn(self._parameters())) if filter_params_fn else None
        order = float(norm_type)
        norm = self._own_impl().gradient_norm(order, counted)
        if self.world_size < dist.get_world_size():
            norms = norm.new_zeros(dist.get_world_size())
            if self.rank == 0:
                norms[self.global_rank] = norm
            dist.all_reduce(norms)
            norm = torch.linalg.vector_norm(norms, order)
        self._own_impl().clip(norm, float(max_norm))
        return norm

    def consolidate_state_dict(self, recipient_rank: int | None = 0) -> None:
        """Collective. With a `recipient_rank` of -1, all ranks get the state."""
        super().consolidate_state_dict(None if recipient_rank == -1 else recipient_rank)

    def state_dict(self, all_ranks: bool = False) -> dict[str, Any]:
        """With `all_ranks` it is collective, and consolidates the state itself."""
        if all_ranks:
            self.consolidate_state_dict(-1)
        return super().state_dict()

    def refresh_trainable(self) -> None:
        """Does nothing: each step follows which parameters are trainable."""


class ShardedDataParallel(_sharded_data_parallel.ShardedDataParallel):
    """isograd's class of this name, with FairScale's arguments and methods."""

    def __init__(
        self,
        module: nn.Module,
        sharded_optimizer: OSS | list[OSS],
        process_group: dist.ProcessGroup | None = None,
        broadcast_buffers: bool = True,
        sync_models_at_startup: bool = True,
        reduce_buffer_size: int = 2**23,
        auto_refresh_trainable: bool = True,
        reduce_fp16: bool = False,
        warn_on_trainable_params_changed: bool = True,
        *,
        check_drift: bool = True,
        check_finite: bool = True,
    ) -> None:
        super().__init__(
            module,
            sharded_optimizer,
            broadcast_buffers=broadcast_buffers,
            init_sync=sync_models_at_startup,
            check_drift=check_drift,
            check_finite=check_finite,
        )
        ranks = dist.get_process_group_ranks
        if process_group is not None and ranks(process_group) != ranks(self.process_group):
            raise _C.UsageError(
                f"process_group has the ranks {ranks(process_group)}, but the optimizer's group "
                f"has {ranks(self.process_group)}. Give both the same one."
            )

    def zero_grad(self, set_to_none: bool = False) -> None:
        super().zero_grad(set_to_none)

    def refresh_trainable(self) -> None:
        """Does nothing: each backward pass follows which parameters are trainable."""

    def reduce(self) -> None:
        """Collective. Reduces the gradients that passes under `no_sync` have accumulated."""
        self._reducer.end_step()

    def sync_buffers(self, blocking: bool = False) -> None:
        """Collective. Gives all ranks the buffers of the group's first. It always blocks."""
        self._reducer.share_buffers()

    def __getattr__(self, name: str) -> Any:
        """Looks up in the wrapped module any attribute that the wrapper lacks."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module":
                raise
            return getattr(self.module, name)
