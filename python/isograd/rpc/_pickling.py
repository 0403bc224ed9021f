"""Pickles calls and their outcomes, and runs the calls that arrive. The extension calls these."""

import contextlib
import io
import pickle
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.futures import Future

from isograd import _C

Attachment = torch.Tensor | _C.Reference

_TORCHSCRIPT = (torch._C.ScriptFunction, torch._C.ScriptMethod, torch.jit.ScriptModule)

_loading = threading.local()


class _Pickler(pickle.Pickler):
    """Keeps tensors and references out of the pickle, so that the C++ side sends them itself."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.attachments: list[Attachment] = []

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, HasReference):
            return self._attach(obj._reference, _attachment)
        if isinstance(obj, _TORCHSCRIPT):
            raise _C.UsageError(
                f"A remote call cannot carry TorchScript, but got a {type(obj).__name__}. Call a "
                "plain Python function that makes or uses it on the other worker."
            )
        if not isinstance(obj, torch.Tensor):
            return NotImplemented
        if type(obj) in (torch.Tensor, nn.Parameter) and can_travel(obj):
            return self._attach(obj, _parameter if type(obj) is nn.Parameter else _attachment)
        if obj.requires_grad and torch.is_grad_enabled() and _C.is_recording():
            raise _C.UsageError(
                f"A gradient cannot travel back to a {type(obj).__name__} of layout {obj.layout}. "
                "Send a dense or sparse COO torch.Tensor, or detach it."
            )
        return NotImplemented

    def _attach(self, attachment: Attachment, restore: Callable[[int], Any]) -> Any:
        self.attachments.append(attachment)
        return restore, (len(self.attachments) - 1,)


class HasReference:
    """The base of `RRef`."""

    _reference: _C.Reference


def can_travel(tensor: torch.Tensor) -> bool:
    unusual = tensor.is_meta or tensor.is_nested or tensor.is_quantized
    return tensor.layout in (torch.strided, torch.sparse_coo) and not unusual


def _attachment(index: int) -> Any:
    return _loading.attachments[index]


def _parameter(index: int) -> torch.Tensor:
    """Restores a Parameter, except in an autograd context, where it must keep its `grad_fn`."""
    tensor: torch.Tensor = _attachment(index)
    return nn.Parameter(tensor, tensor.requires_grad) if tensor.is_leaf else tensor


def dump(value: Any) -> tuple[bytes, list[Attachment]]:
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(value)
    return file.getvalue(), pickler.attachments


def dump_outcome(outcome: Any) -> tuple[bytes, list[Attachment]]:
    try:
        return dump(outcome)
    except Exception as error:
        return dump(failure(error))


def load(data: bytes, attachments: list[Any]) -> Any:
    outer = getattr(_loading, "attachments", None)
    _loading.attachments = attachments
    try:
        return pickle.loads(data)
    finally:
        _loading.attachments = outer


class Raised:
    """The outcome of a function that raised. It keeps no frame alive."""

    def __init__(self, error: BaseException, message: str) -> None:
        self.message = message
        self._type = b""
        # A BaseException such as SystemExit loses its type, so that it does not end the caller too.
        if isinstance(error, Exception):
            with contextlib.suppress(pickle.PicklingError, AttributeError):
                self._type = pickle.dumps(type(error))

    def exception(self) -> Exception:
        """The error to raise: of the original type if that can be rebuilt here from a message."""
        with contextlib.suppress(Exception):
            error: Exception = pickle.loads(self._type)(self.message)
            if self.message in error.args:
                return error
        return _C.RemoteError(self.message)


def failure(error: BaseException) -> Raised:
    """The outcome of a call that failed on this worker. Prints it, as the caller may never look."""
    name, _ = _C.worker_info("")
    summary = traceback.format_exception_only(error)[-1].strip()
    trace = "".join(traceback.format_exception(error)).rstrip()
    message = f'On worker "{name}", {summary}\n\n{trace}'
    # The caller must get its answer even if the stream is missing or closed.
    with contextlib.suppress(Exception):
        sys.stderr.write(f"isograd: {message}\n")
    return Raised(error, message)


def unwrap(outcome: Any) -> Any:
    if type(outcome) is Raised:
        raise outcome.exception()
    return outcome


def serve(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Runs a call. Returns its result, a `Raised`, or for `async_execution` a promise."""
    try:
        result = function(*args, **kwargs)
        return _promise(result) if hasattr(function, "_wrapped_async_rpc_function") else result
    except BaseException as error:
        return failure(error)


def _promise(future: Any) -> _C.Promise:
    if not isinstance(future, torch._C.Future):
        raise TypeError(
            f"A function with async_execution must return a Future, not {type(future).__name__}."
        )
    promise = _C.Promise()
    future.add_done_callback(lambda done: promise.set_result(serve(done.value, (), {})))
    return promise


def complete(future: Future[Any], read: Callable[[], Any]) -> None:
    try:
        outcome = read()
    except Exception as error:
        outcome = Raised(error, str(error))
    if type(outcome) is Raised:
        # After set_exception, `wait_all` would take the future for a success and go on waiting.
        _C.fail_future(future, outcome.message.encode(errors="replace"), outcome.exception)
    else:
        future.set_result(outcome)
