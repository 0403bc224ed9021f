"""Runs a function on RPC workers named w0, w1 and so on."""

import time

from isograd import _C, rpc
from ranks import run_ranks


def run_workers(size, function, *, options=None, **settings):
    """Returns `function(rank)` of each worker, which then shuts down gracefully."""
    __tracebackhide__ = True

    def work(rank):
        rpc.init_rpc(
            f"w{rank}", rpc_backend_options=rpc.TensorPipeRpcBackendOptions(**options or {})
        )
        result = function(rank)
        rpc.shutdown()
        return result

    return run_ranks(size, work, **{"backend": None, **settings})


def run_caller(size, function, **settings):
    """Returns `function()` of rank 0. The others only serve."""
    __tracebackhide__ = True
    return run_workers(size, lambda rank: function() if rank == 0 else None, **settings)[0]


def count_live_objects():
    return _C.count_references() + _C.count_contexts()


def assert_become_empty(*workers):
    end = time.monotonic() + 20
    while (counts := [rpc.rpc_sync(to, count_live_objects) for to in workers]) != [0] * len(
        workers
    ):
        assert time.monotonic() < end, counts
        time.sleep(0.005)
