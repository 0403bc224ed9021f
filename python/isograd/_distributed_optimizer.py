"""An optimizer for parameters on several workers."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.futures import Future

from isograd import _C, rpc
from isograd._arguments import check_context_id

_Factory = Callable[..., torch.optim.Optimizer]


class DistributedOptimizer:
    """Updates parameters on their owners, as torch.distributed.optim's class does.

    Each owner gets `optimizer_class(its_parameters, *args, **kwargs)`.
    """

    def __init__(
        self,
        optimizer_class: _Factory,
        params_rref: Iterable[rpc.RRef[Any]],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        shares: dict[rpc.WorkerInfo, list[rpc.RRef[Any]]] = {}
        for parameter in params_rref:
            if not isinstance(parameter, rpc.RRef):
                raise TypeError(
                    f"A parameter is a {type(parameter).__name__}. Pass RRef(parameter)."
                )
            shares.setdefault(parameter.owner(), []).append(parameter)
        if not shares:
            raise _C.UsageError("DistributedOptimizer got no parameters.")
        self.remote_optimizers: list[rpc.RRef[torch.optim.Optimizer]] = _results(
            rpc.rpc_async(owner, _make, (optimizer_class, share, args, kwargs))
            for owner, share in shares.items()
        )

    def step(self, context_id: int) -> None:
        """Returns when every owner has applied the gradients of the context.

        An owner takes one step at a time, over all distributed optimizers.
        """
        check_context_id(context_id)
        _C.check_context(context_id)
        _results(
            rpc.rpc_async(optimizer.owner(), _step, (optimizer, context_id))
            for optimizer in self.remote_optimizers
        )


def _results(futures: Iterable[Future[Any]]) -> list[Any]:
    """Waits for all, even after one has failed, so that none is still running on return."""
    started = list(futures)
    for future in started:
        with contextlib.suppress(Exception):
            future.wait()
    return [future.wait() for future in started]


def _make(
    factory: _Factory, share: list[rpc.RRef[Any]], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> rpc.RRef[torch.optim.Optimizer]:
    return rpc.RRef(factory([parameter.local_value() for parameter in share], *args, **kwargs))


def _step(remote: rpc.RRef[torch.optim.Optimizer], context_id: int) -> None:
    optimizer = remote.local_value()
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    _C.step_with_gradients(context_id, parameters, optimizer.step)
