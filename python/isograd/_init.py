"""Starts a job, and torch.distributed's default group on it."""

import os
import sys
import warnings
import weakref
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from isograd import _C
from isograd._backend import started

_guards: weakref.WeakKeyDictionary[dist.ProcessGroup, _C.Guard] = weakref.WeakKeyDictionary()


def init(
    address: str = "",
    *,
    rank: int | None = None,
    world_size: int | None = None,
    timeout: timedelta | None = None,
    exact: bool = False,
) -> dist.ProcessGroup:
    """Joins the job, and sets up and returns torch.distributed's default group. Collective.

    It works under `isograd run`, torchrun, srun and mpirun; alone, it gives a world of one. isograd
    carries CPU tensors. If there is a GPU, the rank's own becomes the current device, unless CUDA
    is already in use, and NCCL carries CUDA tensors, or Gloo if ranks share a GPU.

    In a job of several ranks it also sets those of torchrun's environment variables that are
    missing, such as RANK and WORLD_SIZE, by which frameworks tell that they are not alone.

    Args:
        address: Where the ranks meet: `env://`, `tcp://HOST:PORT` or `file:///PATH`. By default the
            launcher decides.
        rank, world_size: This process's rank, and the number of ranks. Give both or neither.
        timeout: The longest wait for others. By default ISOGRAD_TIMEOUT seconds, or 30 minutes.
        exact: Whether isograd's sums add the ranks' terms in rank order between hosts and on GPUs
            too, as they always do in shared memory. It is slower.
    """
    if dist.is_initialized():
        raise _C.UsageError(
            "The default process group already exists. Call init() once, or call "
            "torch.distributed.destroy_process_group() first."
        )
    world = _C.Communicator.from_launcher(address, rank, world_size, timeout, exact)
    for_cuda = choose_cuda_backend(world, _select_gpu(world))
    store = world.make_store()
    _export(world.environment_for_frameworks(store))
    return make_default_group(world, store, for_cuda)


def make_default_group(
    world: _C.Communicator, store: Store, for_cuda: str | None
) -> dist.ProcessGroup:
    token = started.set(world)
    try:
        dist.init_process_group(
            f"cpu:isograd,cuda:{for_cuda}" if for_cuda else "isograd",
            store=store,
            rank=world.rank,
            world_size=world.size,
            timeout=world.timeout,
        )
    finally:
        started.reset(token)
    group = dist.group.WORLD
    assert group is not None
    if for_cuda == "gloo":
        # Older torch leaves this unset beside a custom backend, and then warns at the end.
        group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    elif for_cuda == "nccl" and world.size > 1:
        _guards[group] = world.guard(group._get_backend(torch.device("cuda")))
    return group


def _export(changes: dict[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _select_gpu(world: _C.Communicator) -> str:
    """Selects this rank's GPU and returns its UUID, or "" if none works: a job may need none."""
    if torch.cuda.device_count() == 0:
        return ""
    try:
        if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            world.select_device()
        return str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)
    except RuntimeError as error:
        warnings.warn(f"isograd goes on without the GPU: {error}", stacklevel=1)
        return ""


def choose_cuda_backend(world: _C.Communicator, uuid: str) -> str | None:
    """The backend for CUDA tensors, if any. Collective, even for a rank with no GPU's `uuid`."""
    shared = world.find_shared_device(uuid)
    if shared and world.rank == 0:
        print(
            f"isograd: {shared}, which NCCL does not allow. torch.distributed falls back to Gloo "
            "for CUDA tensors.",
            file=sys.stderr,
        )
    if not uuid:
        return None
    return "nccl" if dist.is_nccl_available() and not shared else "gloo"
