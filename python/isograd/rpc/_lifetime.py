"""Starting and ending a worker."""

import enum
import os
from collections.abc import Mapping, Sequence
from types import NoneType
from urllib.parse import parse_qs

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, TCPStore

from isograd import _C
from isograd._arguments import INTEGER, check_type, wrong_type
from isograd.rpc._calls import duration

_Device = int | str | torch.device


class BackendType(enum.Enum):
    """There is one backend. It has torch's name, so that programs need no change."""

    TENSORPIPE = "TENSORPIPE"


class RpcBackendOptions:
    """The two options that torch's backends have in common. `init_rpc` gives the rest defaults."""

    def __init__(self, rpc_timeout: float = 60.0, init_method: str = "env://") -> None:
        self.rpc_timeout = rpc_timeout
        self.init_method = init_method


class TensorPipeRpcBackendOptions(RpcBackendOptions):
    """The options of `init_rpc`.

    Args:
        num_worker_threads: How many called functions run at once. A function stops counting once it
            makes a call or waits for one.
        rpc_timeout: In seconds, for calls that give no timeout of their own. 0 is no limit.
        init_method: Where the workers meet: `env://`, `tcp://HOST:PORT` or `file:///PATH`.
        device_maps: For each callee's name, a map from this worker's devices to the callee's, which
            says where tensors arrive. Results are mapped back.
        devices, _transports, _channels: Ignored.
    """

    def __init__(
        self,
        *,
        num_worker_threads: int = 16,
        rpc_timeout: float = 60.0,
        init_method: str = "env://",
        device_maps: Mapping[str, Mapping[_Device, _Device]] | None = None,
        devices: Sequence[_Device] | None = None,
        _transports: Sequence[str] | None = None,
        _channels: Sequence[str] | None = None,
    ) -> None:
        super().__init__(rpc_timeout, init_method)
        self.num_worker_threads = num_worker_threads
        self.device_maps: dict[str, dict[torch.device, torch.device]] = {}
        for worker, device_map in (device_maps or {}).items():
            self.set_device_map(worker, device_map)
        self.set_devices(devices or ())

    def set_device_map(self, to: str, device_map: Mapping[_Device, _Device]) -> None:
        """Adds to the map for the worker `to`."""
        check_type("A device map's worker", to, str, "a name")
        check_type("device_map", device_map, Mapping, "a dict")
        known = self.device_maps.setdefault(to, {})
        for here, there in (map(_device, pair) for pair in device_map.items()):
            if known.setdefault(here, there) != there:
                raise _C.UsageError(f"{here} is mapped to both {known[here]} and {there} on {to}.")

    def set_devices(self, devices: Sequence[_Device]) -> None:
        self.devices = [_device(device) for device in devices]


def _device(device: _Device) -> torch.device:
    named = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return (
        torch.device("cpu") if named.type == "cpu" else torch.device(named.type, named.index or 0)
    )


def init_rpc(
    name: str,
    backend: BackendType | None = None,
    rank: int = -1,
    world_size: int | None = None,
    rpc_backend_options: RpcBackendOptions | None = None,
) -> None:
    """Makes this process the worker `name`. Collective: none serves a call before all are ready.

    Args:
        backend: Makes no difference, since there is only one.
        rank, world_size: This process's rank, and the number of workers. By default the launcher
            decides.
    """
    _C.check_rpc_not_started()
    check_type("name", name, str, "a string")
    check_type("backend", backend, (enum.Enum, NoneType), "a member of BackendType")
    check_type("rank", rank, (*INTEGER, NoneType), "an int")
    check_type("world_size", world_size, (*INTEGER, NoneType), "an int")
    options = _complete(rpc_backend_options or RpcBackendOptions())
    timeout = duration(options.rpc_timeout, "rpc_timeout")
    comm = _meet(options.init_method, None if rank == -1 else rank, world_size)
    _C.init_rpc(name, comm, options.num_worker_threads, timeout, options.device_maps)


def _complete(given: RpcBackendOptions) -> TensorPipeRpcBackendOptions:
    """Checks the options, which may be of torch's own classes, and adds those that they lack."""
    if not (hasattr(given, "rpc_timeout") and hasattr(given, "init_method")):
        raise wrong_type("rpc_backend_options", given, "an instance of RpcBackendOptions")
    names = ("num_worker_threads", "rpc_timeout", "init_method", "device_maps")
    options = TensorPipeRpcBackendOptions(
        **{name: getattr(given, name) for name in names if hasattr(given, name)}
    )
    check_type("num_worker_threads", options.num_worker_threads, INTEGER, "an int")
    check_type("init_method", options.init_method, str, "a string")
    return options


def _meet(init_method: str, rank: int | None, size: int | None) -> _C.Communicator:
    address, _, query = init_method.partition("?")
    given = {name: values[-1] for name, values in parse_qs(query).items()}
    rank = _number(given, "rank") if rank is None else rank
    size = _number(given, "world_size") if size is None else size
    if dist.is_initialized() and (address == "env://" or address == _default_tcp_address()):
        own = dist.get_rank(), dist.get_world_size()
        # The default group's store may be holding the port that the address names.
        if rank in (None, own[0]) and (size or _number(os.environ, "WORLD_SIZE")) == own[1]:
            store = PrefixStore("isograd.rpc", dist.distributed_c10d._get_default_store())
            return _C.Communicator.on_store(store, *own, None)
    if (rank is None) != (size is None):
        rank = _number(os.environ, "RANK") if rank is None else rank
        size = _number(os.environ, "WORLD_SIZE") if size is None else size
        if size is None:
            raise _C.UsageError("init_rpc needs a world_size: workers cannot join later.")
    return _C.Communicator.from_launcher(
        "" if address == "env://" else address, rank, size, None, False
    )


def _default_tcp_address() -> str | None:
    """The address of the default process group's store, if that is a TCP store."""
    store = dist.distributed_c10d._get_default_store()
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return f"tcp://{store.host}:{store.port}" if isinstance(store, TCPStore) else None


def _number(settings: Mapping[str, str], name: str) -> int | None:
    value = settings.get(name, "").strip()
    if value and not value.isdecimal():
        raise _C.UsageError(f'{name} is "{value}", but must be a whole number.')
    return int(value) if value else None


def shutdown(graceful: bool = True, timeout: float = 0) -> None:
    """Ends this worker, and frees what it owns. `init_rpc` can then be called again.

    Args:
        graceful: Whether to go on serving until all living workers have called `shutdown` and no
            call is left. Otherwise the pending calls fail.
        timeout: For that wait, in seconds. 0 is no limit.
    """
    _C.shutdown_rpc(graceful, duration(timeout))
