"""References to values on other workers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NoReturn, TypeVar, cast

from isograd import _C, dist_autograd
from isograd.rpc import _calls
from isograd.rpc._calls import UNSET, Function, Worker, WorkerInfo
from isograd.rpc._pickling import HasReference, serve, unwrap

_Value = TypeVar("_Value")


class RRef(HasReference, Generic[_Value]):
    """Refers to a value on one worker, its owner, which frees it when no worker has an RRef to it.

    `RRef(value)` makes this worker the owner. An RRef can be part of any argument or result.
    """

    def __init__(self, value: _Value, type_hint: Any = None) -> None:
        self._reference = _C.Reference(value)

    @classmethod
    def _of(cls, reference: _C.Reference) -> "RRef[Any]":
        rref = cls.__new__(cls)
        rref._reference = reference
        return rref

    def owner(self) -> WorkerInfo:
        return WorkerInfo(*self._reference.owner())

    def owner_name(self) -> str:
        return self.owner().name

    def is_owner(self) -> bool:
        return self._reference.is_owner()

    def confirmed_by_owner(self) -> bool:
        """Whether the owner knows of this RRef. For the result of `remote`: once the value is made.

        For an RRef that came from a third worker, it may wait for the owner's answer.
        """
        return self._reference.is_confirmed()

    def to_here(self, timeout: float = UNSET) -> _Value:
        """Returns the value itself on the owner, and a copy elsewhere.

        It waits until the value has been made, and raises the error of a call that failed to make
        it.
        """
        return cast(_Value, unwrap(self._reference.fetch(_calls.call_timeout(timeout))))

    def local_value(self) -> _Value:
        """Returns the value, once it has been made. Only the owner may call this."""
        return cast(_Value, unwrap(self._reference.local_value()))

    def rpc_sync(self, timeout: float = UNSET) -> Any:
        """A proxy for the value, whose methods run on the owner through `rpc_sync`."""
        return _Proxy(self, _calls.rpc_sync, timeout)

    def rpc_async(self, timeout: float = UNSET) -> Any:
        """A proxy for the value, whose methods run on the owner through `rpc_async`."""
        return _Proxy(self, _calls.rpc_async, timeout)

    def remote(self, timeout: float = UNSET) -> Any:
        """A proxy for the value, whose methods run on the owner through `remote`."""
        return _Proxy(self, remote, timeout)

    def backward(self, dist_autograd_ctx_id: int = -1, retain_graph: bool = False) -> None:
        """Runs backward from the value, a scalar tensor. Only the owner may give no context."""
        if self.is_owner():
            _backward(self, dist_autograd_ctx_id, retain_graph)
        elif dist_autograd_ctx_id == -1:
            raise _C.UsageError("backward needs a context's id on a worker that is not the owner.")
        else:
            _calls.rpc_sync(self.owner(), _backward, (self, dist_autograd_ctx_id, retain_graph))

    def __reduce__(self) -> NoReturn:
        raise _C.UsageError("An RRef can be pickled or copied only as a part of a remote call.")

    def __repr__(self) -> str:
        return f"RRef(owner={self.owner_name()!r})"


#: In torch, the base class of `RRef`.
PyRRef = RRef


def remote(
    to: Worker,
    func: Function,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = UNSET,
) -> RRef[Any]:
    """As `rpc_async`, but the result stays on that worker. An error is raised at its first use."""
    return RRef._of(_C.remote(*_calls.request(to, func, args, kwargs, timeout)))


class _Proxy:
    def __init__(self, rref: RRef[Any], call: Callable[..., Any], timeout: float) -> None:
        self.__target = rref, call, timeout

    def __getattr__(self, name: str) -> Callable[..., Any]:
        rref, call, timeout = self.__target

        def method(*args: Any, **kwargs: Any) -> Any:
            return call(rref.owner(), _run_method, (rref, name, args, kwargs), timeout=timeout)

        return method


def _run_method(rref: RRef[Any], name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return serve(getattr(rref.local_value(), name), args, kwargs)


def _backward(rref: RRef[Any], context_id: int, retain_graph: bool) -> None:
    if context_id == -1:
        rref.local_value().backward(retain_graph=retain_graph)
    else:
        dist_autograd.backward(context_id, [rref.local_value()], retain_graph)
