"""The wrapper that the Trainer, Accelerate and Lightning get at sharding levels 2 and 3.

At level 3 each call of a unit is collective, yet the ranks may generate different numbers of
tokens, for different numbers of batches. So a rank that reaches the end of a lockstep block waits
there, and serves its shards to the ranks that are still inside. Blocks nest, as a call of
`generate` does in an evaluation loop, and the innermost block in which any rank waits ends first.

To know when, the ranks vote before each gather, and the greatest vote wins. A rank that needs a
unit votes `_RUNNING`. A rank that waits votes the depth of its block, or 0 if it waits in `Join`.
"""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch
from torch import nn
from torch.distributed.algorithms.join import JoinHook

from isograd import _C, _join, _units
from isograd._sharded_data_parallel import ShardedDataParallel
from isograd._sharded_optimizer import ShardedOptimizer

_RUNNING = sys.maxsize


class ManagedDataParallel(ShardedDataParallel):
    """A `ShardedDataParallel` that may get its optimizers later, and whose model can generate."""

    def __init__(
        self,
        module: nn.Module,
        optimizers: Sequence[ShardedOptimizer],
        shard_parameters: tuple[()] | Literal["auto"],
        **options: Any,
    ) -> None:
        optimizers = optimizers or [ShardedOptimizer([{"params": []}], torch.optim.SGD)]
        super().__init__(module, optimizers, shard_parameters, **options)
        self._depth = 0
        for each in module.modules() if self._unit_paths else ():
            if hasattr(type(each), "generate"):
                vars(each)["generate"] = _in_lockstep(each.generate, weakref.ref(self))

    def _use_optimizers(self, optimizers: list[ShardedOptimizer]) -> None:
        """Collective. From now on the gradients go to these optimizers' shards."""
        if optimizers and optimizers != self._optimizers:
            self._optimizers = optimizers
            self._attach(parameters=False, buffers=False)
            for unit in self._unit_paths:
                _units.attach(unit, self._param_dtype)

    def no_sync(self) -> Any:
        """Has no effect except under `Join`, which needs it: ranks would keep whole gradients."""
        if self._join_config.enable:
            return super().no_sync()
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def _lockstep(self) -> Iterator[None]:
        """Collective. A block in which the ranks may call the model different numbers of times."""
        if not self._unit_paths or self._open_gathers:
            yield
            return
        # Methods such as `generate` use the outermost unit's parameters without calling that unit.
        scope = _C.UnitList(list(self.module.parameters()), self.module).gather_for_call()
        self._depth += 1
        self._vote_before_gathers()
        try:
            yield
            self._wait_in_lockstep()
        finally:
            self._depth -= 1
            if not self._depth and not self._join_config.enable:
                self._reducer.set_round_listener(None)
            scope.end([])

    def _wait_in_lockstep(self) -> None:
        """Collective. Serves the other ranks until all are waiting in the current block."""
        while self._depth and (greatest := self._vote(self._depth)) > self._depth:
            if greatest == _RUNNING:
                self._reducer.shadow()

    def _vote_before_gathers(self) -> None:
        wrapper = weakref.proxy(self)
        self._reducer.set_round_listener(lambda: wrapper._vote(_RUNNING))

    def _vote(self, own: int) -> int:
        """Collective. Returns the greatest vote. Under `Join` each vote starts a round."""
        if own and not self._join_config.throw_on_early_termination:
            _join.notify(self)
        return max(int(vote or 0) for vote in self._optimizers[0]._all_gather(own))

    def join_hook(self, **kwargs: Any) -> JoinHook:
        hook = super().join_hook(**kwargs)
        if not self._unit_paths:
            return hook
        self._vote_before_gathers()
        return _VotingHook(self, hook)


class _VotingHook(JoinHook):
    """Runs `hook` only in the rounds in which a rank needs a unit."""

    def __init__(self, wrapper: ManagedDataParallel, hook: JoinHook) -> None:
        self._wrapper, self._hook = wrapper, hook

    def main_hook(self) -> None:
        if self._wrapper._vote(0) == _RUNNING:
            self._hook.main_hook()
        else:
            _join._Round.has_step = False

    def post_hook(self, is_last_joiner: bool) -> None:
        self._hook.post_hook(is_last_joiner)


def _in_lockstep(method: Any, wrapper: weakref.ref[ManagedDataParallel]) -> Callable[..., Any]:
    # A model may be wrapped again, as for each of Lightning's stages.
    original = getattr(method, "_isograd_original", method)

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        alive = wrapper()
        with contextlib.nullcontext() if alive is None else alive._lockstep():
            return original(*args, **kwargs)

    vars(call)["_isograd_original"] = original
    return call
