"""Calls between named workers, with the interface of torch.distributed.rpc."""

from isograd._C import RemoteError
from isograd.rpc import api, functions
from isograd.rpc._calls import WorkerInfo, get_rpc_timeout, get_worker_info, rpc_async, rpc_sync
from isograd.rpc._lifetime import (
    BackendType,
    RpcBackendOptions,
    TensorPipeRpcBackendOptions,
    init_rpc,
    shutdown,
)
from isograd.rpc._remote_module import RemoteModule
from isograd.rpc._rref import PyRRef, RRef, remote

__all__ = [
    "BackendType",
    "PyRRef",
    "RRef",
    "RemoteError",
    "RemoteModule",
    "RpcBackendOptions",
    "TensorPipeRpcBackendOptions",
    "WorkerInfo",
    "api",
    "functions",
    "get_rpc_timeout",
    "get_worker_info",
    "init_rpc",
    "is_available",
    "remote",
    "rpc_async",
    "rpc_sync",
    "shutdown",
]


def is_available() -> bool:
    """Always true: RPC is part of every build."""
    return True
