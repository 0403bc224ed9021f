"""The public names that programs import from torch.distributed.rpc.api."""

from isograd.rpc._calls import get_rpc_timeout, get_worker_info, rpc_async, rpc_sync
from isograd.rpc._lifetime import shutdown
from isograd.rpc._rref import PyRRef, RRef, remote

__all__ = [
    "PyRRef",
    "RRef",
    "get_rpc_timeout",
    "get_worker_info",
    "remote",
    "rpc_async",
    "rpc_sync",
    "shutdown",
]
