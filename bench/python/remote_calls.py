"""Times rank 0's calls to rank 1, beside torch.distributed.rpc.

TensorPipe polls while it is idle, so each contender is started for its turns and then shut down.
"""

import os
import random
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.autograd
import torch.distributed.rpc
from rounds import Contender, record_times, start
from torch import nn

import isograd

_LARGE_BYTES = 16 * 2**20

torch.manual_seed(0)
_LAYERS = nn.ModuleList(nn.Linear(64, 64) for _ in range(4))


@dataclass(frozen=True)
class _System:
    name: str
    rpc: ModuleType
    autograd: ModuleType
    options: dict[str, Any] = field(default_factory=dict)

    @contextmanager
    def running(self, folder: str) -> Iterator[None]:
        options = self.rpc.TensorPipeRpcBackendOptions(
            init_method=f"file://{folder}/rendezvous", **self.options
        )
        rank = dist.get_rank()
        self.rpc.init_rpc(f"rank{rank}", rank=rank, world_size=2, rpc_backend_options=options)
        yield
        self.rpc.shutdown()


_SYSTEMS = [
    _System("isograd", isograd.rpc, isograd.dist_autograd),
    *(
        _System("torch", torch.distributed.rpc, torch.distributed.autograd, options)
        for options in (
            {},
            {"_transports": ["uv"]},
            {"_transports": ["uv"], "num_worker_threads": 2},
        )
    ),
]


def _echo(value: torch.Tensor) -> torch.Tensor:
    return value


def _layer(index: int, value: torch.Tensor) -> torch.Tensor:
    return torch.tanh(_LAYERS[index](value))


def _round_trip(system: _System, elements: int) -> Callable[[], object]:
    tensor = torch.arange(elements, dtype=torch.float32)

    def call() -> Any:
        return system.rpc.rpc_sync("rank1", _echo, args=(tensor,))

    if not call().equal(tensor):
        raise RuntimeError(f"{system.name} echoed {elements} elements wrongly.")
    return call


def _backward(system: _System, stack: ExitStack) -> Callable[[], object]:
    """Through four layers that alternate between the ranks. The forward pass is not timed."""
    context = stack.enter_context(system.autograd.context())
    inputs = torch.linspace(-1, 1, 32 * 64).view(32, 64).requires_grad_()
    remote = local = inputs
    for index in range(len(_LAYERS)):
        local = _layer(index, local)
        if index % 2:
            remote = _layer(index, remote)
        else:
            remote = system.rpc.rpc_sync("rank1", _layer, args=(index, remote))
    loss = remote.sum()

    def call() -> None:
        system.autograd.backward(context, [loss], retain_graph=True)

    call()
    (expected,) = torch.autograd.grad(local.sum(), inputs)
    torch.testing.assert_close(system.autograd.get_gradients(context)[inputs], expected)
    return call


def _prepare(case: str, system: _System, stack: ExitStack) -> Callable[[], object]:
    if dist.get_rank() != 0:
        return lambda: None
    if case == "backward":
        return _backward(system, stack)
    return _round_trip(system, 1 if case == "small" else _LARGE_BYTES // 4)


def main() -> None:
    os.environ.setdefault("TP_SOCKET_IFNAME", "lo")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    plan = start()
    times: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    same_on_all_ranks = random.Random(0)
    for _ in range(plan.rounds):
        for system in same_on_all_ranks.sample(_SYSTEMS, len(_SYSTEMS)):
            with ExitStack() as stack:
                folders = [stack.enter_context(tempfile.TemporaryDirectory())]
                dist.broadcast_object_list(folders)
                stack.callback(dist.barrier)
                stack.enter_context(system.running(folders[0]))
                settings = ", ".join(f"{k}={v}" for k, v in system.options.items()) or "default"
                for case in plan.cases:
                    with ExitStack() as turn:
                        contender = Contender(system.name, settings, _prepare(case, system, turn))
                        seconds = contender.take_turn(plan.turn_seconds)
                    times[case, system.name, settings].append(seconds)
    for (case, name, settings), all_seconds in times.items():
        record_times(case, name, settings, all_seconds)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
