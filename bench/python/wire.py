"""Counts the bytes that cross between the hosts of two_hosts.py."""

from collections.abc import Callable
from pathlib import Path

import torch.distributed as dist

_COUNTED_CALLS = 3


def _bytes_so_far() -> int:
    dist.barrier()
    lines = Path("/proc/net/dev").read_text().splitlines()
    fields = next(line.partition(":")[2].split() for line in lines if "wire:" in line)
    dist.barrier()
    return int(fields[0]) + int(fields[8])


def bytes_per_call(call: Callable[[], object]) -> float:
    """Collective. In both directions, with the packets' headers."""
    before = _bytes_so_far()
    for _ in range(_COUNTED_CALLS):
        call()
    return (_bytes_so_far() - before) / _COUNTED_CALLS
