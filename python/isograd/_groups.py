"""Gives every process group of torch.distributed a communicator."""

import weakref
from datetime import timedelta
from typing import TypeAlias

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend, PrefixStore
from torch.distributed.constants import default_pg_timeout
from torch.distributed.device_mesh import DeviceMesh

from isograd import _C

_companion_comms: weakref.WeakKeyDictionary[dist.ProcessGroup, _C.Communicator] = (
    weakref.WeakKeyDictionary()
)
#: Asking torch for a group's backend takes longer than a small collective.
_own_backends: weakref.WeakKeyDictionary[dist.ProcessGroup, Backend] = weakref.WeakKeyDictionary()


#: What isograd takes for a group. A mesh must have one dimension.
GroupLike: TypeAlias = dist.ProcessGroup | DeviceMesh


def group_or_default(group: GroupLike | None) -> dist.ProcessGroup:
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise _C.UsageError(
                f"Expected a group or a mesh of one dimension, but this mesh has {group.ndim}. "
                'Choose one, as in mesh["data"].'
            )
        group = group.get_group()
    if group is None:
        group = dist.group.WORLD
    if group is None:
        raise _C.UsageError("There is no default process group. Call isograd.init() first.")
    if not isinstance(group, dist.ProcessGroup):
        raise _C.UsageError(
            f"Expected a process group that this rank is a member of, but got {group!r}."
        )
    return group


def comm_of(group: GroupLike | None) -> _C.Communicator:
    """The communicator over the ranks of `group`, by default of all ranks.

    A group of another backend, such as Gloo, gets a companion communicator. The first call for such
    a group is collective: it starts a job, which lasts as long as the group or the communicator
    does.
    """
    group = group_or_default(group)
    if own := own_comm(group):
        return own
    if group not in _companion_comms:
        store = PrefixStore("companion", group.get_group_store())
        options = getattr(_cpu_backend(group), "options", None)
        timeout = chosen_timeout(getattr(options, "_timeout", None))
        # A trace would otherwise call this process by its rank in the group.
        recording = _C.TraceRecording(dist.get_rank(), dist.get_world_size())
        _companion_comms[group] = _C.Communicator.on_store(
            store, group.rank(), group.size(), timeout
        )
        del recording
    return _companion_comms[group]


def own_comm(group: dist.ProcessGroup) -> _C.Communicator | None:
    """The communicator of `group` if isograd is its backend for CPU tensors."""
    if (backend := _own_backends.get(group)) is not None:
        return _C.comm_of_backend(backend)
    backend = _cpu_backend(group)
    comm = _C.comm_of_backend(backend)
    if comm is not None and backend is not None:
        _own_backends[group] = backend
    return comm


def chosen_timeout(timeout: timedelta | None) -> timedelta | None:
    """`timeout`, or None if it is torch's default, which must not override ISOGRAD_TIMEOUT."""
    return None if timeout == default_pg_timeout else timeout


def _cpu_backend(group: dist.ProcessGroup) -> Backend | None:
    cpu = torch.device("cpu")
    backend = group._get_backend(cpu) if cpu in group._device_types else None
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps every backend.
    return getattr(backend, "wrapped_pg", backend)
