"""Backward passes that follow remote calls, with the interface of torch.distributed.autograd."""

from collections.abc import Iterable, Sequence

import torch

from isograd import _C
from isograd._arguments import check_context_id, check_type, wrong_type

__all__ = ["backward", "context", "get_gradients", "is_available"]


class context:  # noqa: N801
    """`with context() as context_id:` records this thread's RPC calls for `backward`.

    The calls that those make are recorded too. Each worker that they reach keeps the context's
    gradients apart from `.grad` and from other contexts, and frees them when the block ends.
    """

    def __enter__(self) -> int:
        self._context = _C.Context()
        return self._context.open()

    def __exit__(self, *exception: object) -> None:
        self._context.release()


def backward(context_id: int, roots: Sequence[torch.Tensor], retain_graph: bool = False) -> None:
    """Runs backward from the scalar `roots`, through every worker that they depend on.

    It returns when all have finished. Each worker adds its leaves' gradients to the context, and
    `.grad` is left unchanged.
    """
    check_context_id(context_id)
    if not isinstance(roots, Iterable) or (isinstance(roots, torch.Tensor) and roots.dim() == 0):
        raise wrong_type("roots", roots, "a list such as [loss]")
    roots = list(roots)
    for root in roots:
        check_type("Each of roots", root, torch.Tensor, "a tensor")
    _C.dist_backward(context_id, roots, retain_graph)


def get_gradients(context_id: int) -> dict[torch.Tensor, torch.Tensor]:
    """The gradient of each of this worker's leaves that has one in the context."""
    check_context_id(context_id)
    return _C.get_gradients(context_id)


def is_available() -> bool:
    """Always true: distributed autograd is part of every build."""
    return True
