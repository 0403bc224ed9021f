"""Runs a function on several ranks, each a fork of the test process."""

import os
import pickle
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NoReturn

import pytest
import torch

# The first optimizer would import it in every rank, which takes seconds.
import torch._dynamo
import torch.distributed as dist

import isograd  # noqa: F401

# A forked child cannot use an OpenMP pool that its parent has started.
torch.set_num_threads(1)

# How long the other ranks get to report after one has failed.
_GRACE_SECONDS = 3

_reservations: list[socket.socket] = []


def run_ranks(
    size: int,
    function: Callable[[int], Any],
    *,
    backend: str | None = "isograd",
    environment: Mapping[str, str] | None = None,
    deadline: float = 60,
    may_die: Collection[int] = (),
    destroy: bool = True,
) -> list[Any]:
    """Returns `function(rank)` of each rank, or fails the test with the ranks' tracebacks.

    The default process group exists during the call. With no `backend` there is none, and the ranks
    get torchrun's variables instead. The ranks in `may_die` may end early, and then give None.
    Without `destroy`, the ranks exit with their process groups standing.
    """
    __tracebackhide__ = True
    variables = {"GLOO_SOCKET_IFNAME": "lo"}
    if backend is None:
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        variables |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(size))

    with tempfile.TemporaryDirectory() as folder:

        def run(rank: int) -> Any:
            place = {} if backend else dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
            os.environ.update({**variables, **place, **(environment or {})})
            if backend:
                dist.init_process_group(
                    backend, f"file://{folder}/store", rank=rank, world_size=size
                )
            return function(rank)

        reports = [Path(folder, str(rank)) for rank in range(size)]
        sys.stdout.flush()
        sys.stderr.flush()
        children = {
            os.fork() or _be_rank(run, rank, reports[rank], destroy): rank for rank in range(size)
        }
        statuses = _await(children, deadline, may_die)
        outcomes = [pickle.loads(path.read_bytes()) if path.exists() else None for path in reports]

    problems = [
        f"Rank {rank} " + _describe(statuses.get(rank), outcomes[rank])
        for rank in range(size)
        if statuses.get(rank) != 0 or outcomes[rank] is None
        if rank not in may_die or outcomes[rank] is not None
    ]
    if problems:
        pytest.fail("\n".join(problems), pytrace=False)
    return [outcome and outcome.get("result") for outcome in outcomes]


def free_port() -> int:
    """A loopback port at which nothing listens, and which other tests cannot take.

    The kernel does not hand out a port that is bound. A server can still listen at it if it sets
    SO_REUSEADDR, as those of isograd and torch do.
    """
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    _reservations.append(reservation)
    return reservation.getsockname()[1]


def _be_rank(run: Callable[[int], Any], rank: int, report: Path, destroy: bool) -> NoReturn:
    status = 1
    try:
        # torch renews its thread pool at the first use after a fork, and aborts if two of
        # autograd's threads do that at once.
        torch.set_num_threads(1)
        report.write_bytes(pickle.dumps({"result": run(rank)}))
        if destroy and dist.is_initialized():
            dist.destroy_process_group()
        status = 0
    except BaseException:
        report.write_bytes(pickle.dumps({"error": traceback.format_exc()}))
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def _await(children: dict[int, int], seconds: float, may_die: Collection[int]) -> dict[int, int]:
    """The exit codes by rank. A rank that had to be killed has none."""
    statuses = {}
    end = time.monotonic() + seconds
    try:
        while children and time.monotonic() < end:
            time.sleep(0.005)
            for pid in list(children):
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    rank = children.pop(pid)
                    statuses[rank] = os.waitstatus_to_exitcode(status)
                    if status != 0 and rank not in may_die:
                        end = min(end, time.monotonic() + _GRACE_SECONDS)
    finally:
        for pid in children:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    return statuses


def _describe(status: int | None, outcome: dict[str, Any] | None) -> str:
    if outcome and "error" in outcome:
        return f"failed:\n{outcome['error']}"
    return "did not end in time." if status is None else f"ended with status {status}."
