"""The tensors that a replayed model gets in place of real ones. Each is faithful, or raises."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from isograd import _C
from isograd._callers import called_by
from isograd._outputs import replace_in, tensors_in

FUNCTION_OUTSIDE_LAYERS = (
    "The model uses an autograd Function, an extension or a checkpoint with use_reentrant=True "
    "outside its layers. Move that code into a layer, or pass use_reentrant=False."
)


class Handle(Tensor):
    """What the code between a model's layers holds in place of a computed tensor.

    Autograd saves only the value, so a handle is alive just as long as that code can still use it.
    """

    #: None if an earlier virtual stage has computed the value and has not sent it.
    value: Tensor | None
    #: The handle's number in its run of the model, which is the same on all stages.
    number: int

    @classmethod
    def of(
        cls, value: Tensor | None, number: int, shape: Sequence[int], dtype: torch.dtype
    ) -> "Handle":
        # An autograd Function that returns such an input makes a view of it, which is refused.
        # Otherwise its backward would be lost unnoticed.
        handle: Handle = Tensor._make_wrapper_subclass(
            cls,
            shape,
            dtype=dtype,
            device=torch.device("cpu"),
            requires_grad=dtype.is_floating_point,
        )
        handle.value, handle.number = value, number
        return handle

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Reached only outside a replay, as when a checkpoint recomputes."""
        return func(*unwrapped(args), **unwrapped(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, *unused: Any, **unused_keywords: Any) -> NoReturn:
        raise _C.UsageError(FUNCTION_OUTSIDE_LAYERS)


def unwrapped(value: Any) -> Any:
    """`value` with the values of its handles in their place. With no handles it is not copied."""
    if not any(isinstance(each, Handle) for each in tensors_in(value)):
        return value
    return replace_in(value, lambda part: isinstance(part, Handle), _value_of)


def _value_of(handle: Handle) -> Tensor:
    if handle.value is None:
        raise _C.UsageError(
            "The model reads a tensor that another stage has computed, in a way that a pipeline "
            "cannot follow. Move that code into a layer."
        )
    return handle.value


class Elsewhere(Tensor):
    """A tensor that another stage has. It shows its shape and dtype, and refuses all computation.

    A plain tensor on the meta device would not do, because some operators accept one beside real
    tensors and return uninitialised memory.
    """

    problem: str
    #: That of the stage which has this stand-in.
    stage_device = torch.device("cpu")

    @classmethod
    def like(cls, tensor: Tensor, problem: str) -> "Elsewhere":
        """`problem` is the message of the `UsageError` for any computation."""
        blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        result = Tensor._make_subclass(cls, blank, tensor.requires_grad)
        # With `_is_param`, a subclass counts as an instance of `Parameter`.
        vars(result).update(problem=problem, _is_param=isinstance(tensor, nn.Parameter))
        return result

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            own = next(each for each in tensors_in((args, kwargs)) if isinstance(each, cls))
            # transformers picks kernels for the device in `train()`, and has none for "meta".
            if operator_name(func) == "device" and called_by(
                "transformers.integrations.hub_kernels", depth=3
            ):
                return own.stage_device
            try:
                result = func(*args, **(kwargs or {}))
            except (RuntimeError, TypeError, IndexError) as error:
                raise _C.UsageError(own.problem) from error
            if operator_name(func) in ("detach", "data") and result is not None:
                return cls.like(result, own.problem)
            if any(each is not own for each in tensors_in(result)):
                raise _C.UsageError(own.problem)
            return result


def operator_name(func: Any) -> str:
    """The name of a function that `__torch_function__` gets, or of the property it accesses."""
    name = getattr(func, "__name__", type(func).__name__)
    return getattr(func.__self__, "__name__", name) if name in ("__get__", "__set__") else name
