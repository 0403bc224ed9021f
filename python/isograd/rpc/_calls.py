"""Workers, and calls to them."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from numbers import Real
from typing import Any

from torch.futures import Future

from isograd import _C
from isograd._arguments import INTEGER, check_type, wrong_type
from isograd.rpc._pickling import unwrap

#: As a timeout, it stands for the `rpc_timeout` of `init_rpc`.
UNSET = -1.0

_FOREVER = timedelta(days=36500)


@dataclass(frozen=True)
class WorkerInfo:
    name: str
    #: The worker's rank.
    id: int


class _Answer(Future[Any]):
    def wait(self) -> Any:
        # Unlike torch's own wait, this one ends at Ctrl-C.
        if not self.done() and threading.current_thread() is threading.main_thread():
            arrived = threading.Event()
            self.add_done_callback(lambda _: arrived.set())
            arrived.wait()
        return super().wait()


Worker = str | int | WorkerInfo
Function = Callable[..., Any] | str


def get_worker_info(worker_name: str | int | None = None) -> WorkerInfo:
    """Looks up a worker by name or rank, or by default this worker."""
    if worker_name is None or isinstance(worker_name, str):
        return WorkerInfo(*_C.worker_info(worker_name or ""))
    check_type("worker_name", worker_name, INTEGER, "a name or a rank")
    names = _C.worker_names()
    if not 0 <= worker_name < len(names):
        raise _C.UsageError(f"There is no worker of rank {worker_name}: there are {len(names)}.")
    return WorkerInfo(names[worker_name], int(worker_name))


def get_rpc_timeout() -> float:
    """The `rpc_timeout` of `init_rpc`, in seconds. 0 is no limit."""
    seconds = _C.rpc_timeout_ms() / 1000
    return seconds if seconds < _FOREVER.total_seconds() else 0.0


def duration(seconds: float, name: str = "timeout") -> timedelta:
    """Converts one of torch's timeouts, in which zero means no limit."""
    check_type(name, seconds, (float, Real), "a number of seconds")
    if not seconds >= 0:
        raise _C.UsageError(f"A timeout is {seconds}, but must be a number of seconds, or 0.")
    if seconds == 0 or seconds > _FOREVER.total_seconds():
        return _FOREVER
    return timedelta(milliseconds=max(1, round(seconds * 1000)))


def call_timeout(seconds: float) -> timedelta | None:
    return None if seconds == UNSET else duration(seconds)


def request(
    to: Worker,
    func: Function,
    args: Sequence[Any] | None,
    kwargs: Mapping[str, Any] | None,
    timeout: float,
) -> tuple[int, Function, tuple[Any, ...], Mapping[str, Any], timedelta | None]:
    """Checks a call's arguments, and converts them to those that `_C` takes."""
    if isinstance(func, str):
        if kwargs:
            raise _C.UsageError(f"The C++ function {func!r} takes no keyword arguments.")
    elif not callable(func):
        raise TypeError(f"func must be callable, or a C++ function's name, but is {func!r}.")
    if args is not None and not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, but is a {type(args).__name__}. Write args=(x,).")
    if kwargs:
        check_type("kwargs", kwargs, (dict, Mapping), "a dict")
    return _rank_of(to), func, tuple(args or ()), kwargs or {}, call_timeout(timeout)


def _rank_of(to: Any) -> int:
    if isinstance(to, str):
        return _C.worker_id(to)
    # torch's own WorkerInfo has an `id` too.
    rank = getattr(to, "id", to)
    if not isinstance(rank, INTEGER):
        raise wrong_type("to", to, "a worker's name, rank or WorkerInfo")
    return int(rank)


def rpc_sync(
    to: Worker,
    func: Function,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = UNSET,
) -> Any:
    """Runs `func(*args, **kwargs)` on a worker, and returns its result or raises its exception.

    Args:
        to: The worker's name, rank or `WorkerInfo`.
        func: A callable that can be pickled, or the name of a function that a C++ worker has
            registered.
        timeout: In seconds, or 0 for none. By default the `rpc_timeout` of `init_rpc`.
    """
    return unwrap(_C.rpc_sync(*request(to, func, args, kwargs, timeout)))


def rpc_async(
    to: Worker,
    func: Function,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = UNSET,
) -> Future[Any]:
    """As `rpc_sync`, but returns once the arguments have been read, so they may then be changed."""
    future = _Answer()
    _C.rpc_async(*request(to, func, args, kwargs, timeout), future)
    return future
