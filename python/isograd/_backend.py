"""Makes isograd a backend of torch.distributed."""

from contextvars import ContextVar

import torch.distributed as dist
from torch._C._distributed_c10d import Backend, _DistributedBackendOptions

from isograd import _C
from isograd._groups import chosen_timeout, own_comm

#: Passes the communicator that `init` has made through `init_process_group` to `_create`.
started: ContextVar[_C.Communicator | None] = ContextVar("started", default=None)


def register() -> None:
    """The `torch.distributed.backends` entry point."""
    dist.Backend.register_backend("isograd", _create, extended_api=True, devices=["cpu"])


def _create(group: _DistributedBackendOptions, options: object) -> Backend:
    # In a group with a backend for each device, all get the options that are meant for one.
    if options is not None and not isinstance(options, Backend.Options):
        raise _C.UsageError(f"The isograd backend takes no pg_options, but got {options!r}.")
    return _C.make_backend(started.get() or _connect(group))


def _connect(group: _DistributedBackendOptions) -> _C.Communicator:
    timeout = chosen_timeout(group.timeout)
    # Groups of one job share its first error and its deadlock detection.
    if dist.group.WORLD is not None and (world := own_comm(dist.group.WORLD)):
        return world.open_among(group.group_id, group.global_ranks_in_group, timeout)
    return _C.Communicator.on_store(group.store, group.group_rank, group.group_size, timeout)
