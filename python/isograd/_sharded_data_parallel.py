"""Data parallel with sharded gradients, and optionally sharded parameters."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NoReturn

import torch
from torch import nn
from torch.distributed.algorithms.join import Join

from isograd import _C, _dtensors, _join, _summary, _units
from isograd._blocks import is_called, repeated_blocks
from isograd._data_parallel import DistributedDataParallel, check_dtype
from isograd._groups import GroupLike, comm_of, group_or_default
from isograd._materialize import materialize
from isograd._sharded_optimizer import ShardedOptimizer


class ShardedDataParallel(DistributedDataParallel):
    """Data parallel with sharded gradients (ZeRO stage 2), and optionally weights (stage 3).

    isograd calls these stages sharding levels 2 and 3. Each range of a gradient is reduced to the
    rank that updates it, and the other ranks free theirs. `.grad` can therefore be cleared but not
    read: clip with `isograd.clip_grad_norm`. `optimizer` is a `ShardedOptimizer` or several, and
    construction is collective over its group.

    The parameters of each submodule in `shard_parameters` are sharded too, and gathered while that
    submodule is called, like a unit of FSDP. "auto" lists the model's repeated blocks, and the
    model itself for the rest. All ranks must call those submodules in the same order. Tensors on
    the meta device get memory on `device` a module at a time, and values from `initialize(module)`
    or the module's `reset_parameters`.

    With a `replicate_group` the sharding is hybrid. That group has one rank from each of several
    groups like the optimizer's, each of which shards a copy of the model.

    `param_dtype` and `reduce_dtype` are those of FSDP2's `MixedPrecisionPolicy`. The units, which
    must then hold all parameters, are gathered and compute in `param_dtype`, and their
    floating-point inputs are cast to it. The weights are updated and saved in their own dtype.
    """

    def __init__(
        self,
        module: nn.Module,
        optimizer: ShardedOptimizer | Sequence[ShardedOptimizer],
        shard_parameters: Iterable[nn.Module] | Literal["auto"] = (),
        *,
        replicate_group: GroupLike | None = None,
        param_dtype: torch.dtype | None = None,
        reduce_dtype: torch.dtype | None = None,
        broadcast_buffers: bool = True,
        init_sync: bool = True,
        bucket_cap_mb: float | None = None,
        device: torch.device | str = "cpu",
        initialize: Callable[[nn.Module], object] | None = None,
        check_drift: bool = True,
        check_finite: bool = True,
    ) -> None:
        optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        if not optimizers or not all(isinstance(each, ShardedOptimizer) for each in optimizers):
            raise _C.UsageError(
                f"ShardedDataParallel needs a ShardedOptimizer or several, but got {optimizer!r}."
            )
        if any(
            issubclass(each._recipe.optimizer_class, torch.optim.SparseAdam) for each in optimizers
        ):
            raise _C.UsageError(
                "SparseAdam needs sparse gradients, which ShardedDataParallel makes dense. Wrap "
                "the model in DistributedDataParallel."
            )
        check_dtype("param_dtype", param_dtype)
        units = paths_of(shard_parameters, module)
        self._replicate_group = (
            None if replicate_group is None else group_or_default(replicate_group)
        )
        ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
        _dtensors.localize(module, optimizers[0].process_group, ignored)
        materialize(module, units, torch.device(device), initialize, optimizers)
        self._optimizers = optimizers
        self._unit_paths = units
        self._param_dtype = param_dtype
        self._open_gathers = 0
        super().__init__(
            module,
            broadcast_buffers=broadcast_buffers,
            init_sync=init_sync,
            process_group=optimizers[0].process_group,
            bucket_cap_mb=bucket_cap_mb,
            reduce_dtype=reduce_dtype,
            check_drift=check_drift,
            check_finite=check_finite,
        )
        for each in units:
            _units.attach(each, param_dtype)

    def _make_reducer(self, options: _C.ReducerOptions) -> _C.Reducer:
        impls = [each._own_impl() for each in self._optimizers]
        units = list(self._unit_paths.items())
        options.param_dtype = self._param_dtype
        if self._replicate_group is not None:
            options.set_replicate_group(comm_of(self._replicate_group))
        return _C.Reducer.sharded(impls, units, self.module, self.parameters_to_ignore, options)

    def extra_repr(self) -> str:
        """Local. Says how much is sharded, and what stays whole and why."""
        return _summary.of_sharded(self)

    @contextlib.contextmanager
    def gathered(self, module: nn.Module | None = None) -> Iterator[None]:
        """Collective. Gathers the parameters of a submodule, by default all, for a `with` block.

        Inside the block, their modules can be called on one rank alone. Changes to them are kept if
        they are the same on all ranks. Otherwise leaving the block raises a `UsageError`.

        `param_dtype` does not apply in the block: the parameters have their own dtype there.
        """
        parameters = (self.module if module is None else module).parameters()
        scope = _C.UnitList(list(parameters), None).gather()
        self._open_gathers += 1
        try:
            yield
        finally:
            self._open_gathers -= 1
            scope.end_edit()

    def join(
        self,
        divide_by_initial_world_size: bool = True,
        enable: bool = True,
        throw_on_early_termination: bool = False,
    ) -> Join:
        """As torch's, but with the optimizers, since a rank that has joined still owns shards."""
        return Join(
            [self, *self._optimizers],
            enable,
            throw_on_early_termination,
            divide_by_initial_world_size=divide_by_initial_world_size,
        )

    def _begin_joinable_forward(self) -> None:
        if not self._unit_paths:
            super()._begin_joinable_forward()
        elif not self._join_config.is_first_joinable:
            raise _C.UsageError(
                "A model with sharded parameters must be the first in Join's list, and the only "
                "such model there."
            )
        elif self._join_config.throw_on_early_termination and not self._open_gathers:
            _join.notify(self)

    def _copyable_state(self) -> NoReturn:
        raise _C.UsageError(
            "A ShardedDataParallel cannot be copied or pickled. Use isograd.save or its state_dict."
        )


def paths_of(units: Any, model: nn.Module) -> dict[nn.Module, list[str]]:
    """Checks `shard_parameters`, and returns every name that each unit has in the model."""
    if isinstance(units, str) and units == "auto":
        units = repeated_blocks(model) + ([model] if is_called(model) else [])
    if isinstance(units, str) or not isinstance(units, Iterable):
        raise _C.UsageError(
            f'shard_parameters takes a list of submodules or "auto", but got {units!r}.'
        )
    found: dict[nn.Module, list[str]] = {module: [] for module in units}
    for path, module in model.named_modules(remove_duplicate=False):
        if module in found:
            found[module].append(path)
    for module, paths in found.items():
        if not paths:
            raise _C.UsageError(f"shard_parameters has {module!r}, which is not in the model.")
        if not is_called(module):
            raise _C.UsageError(
                f"shard_parameters has {paths[0]}, a {type(module).__name__}, which is never "
                "called. List the modules in it."
            )
    return found
