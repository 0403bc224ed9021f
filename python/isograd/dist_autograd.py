"""Backward passes that follow remote calls, with the interface of torch.distributed.autograd."""

from collections.abc import Sequence

import torch

from isograd import _C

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
    _C.dist_backward(context_id, roots, retain_graph)


def get_gradients(context_id: int) -> dict[torch.Tensor, torch.Tensor]:
    """The gradient of each of this worker's leaves that has one in the context."""
    return _C.get_gradients(context_id)


def is_available() -> bool:
    """Always true: distributed autograd is part of every build."""
    return True
