"""Decorators for functions that are called remotely."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

__all__ = ["async_execution"]


def async_execution(fn: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Says that `fn` returns a `torch.futures.Future`, whose result is then the call's.

    The call holds no thread while it waits. Put this beneath `staticmethod` or `classmethod`.
    """

    @functools.wraps(fn)
    def answered_later(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        return fn(*args, **kwargs)

    # The attribute that torch's decorator sets, so that either decorator works.
    vars(answered_later)["_wrapped_async_rpc_function"] = fn
    return answered_later
