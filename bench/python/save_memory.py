"""Prints the memory that three background saves take, and the size of the files that they write.

The arguments are a sharder and a number of megabytes. Both figures are in bytes, of the rank on
which their ratio is highest.
"""

import sys
import tempfile
from pathlib import Path

import sharders
import torch.distributed as dist
from peak import Peak
from saving import trained

import isograd


def main() -> None:
    isograd.init()
    sharded = trained(getattr(sharders, sys.argv[1]), int(sys.argv[2]))
    with tempfile.TemporaryDirectory(dir=".") as own:
        folder = [own]
        dist.broadcast_object_list(folder)
        isograd.save(folder[0], *sharded)
        peak = Peak()
        for _ in range(3):
            handle = isograd.save_async(folder[0], *sharded)
        handle.wait()
        (part,) = Path(folder[0]).glob(f"parts-*/rank-{dist.get_rank():05}.*")
        figures = [(0, 1)] * dist.get_world_size()
        dist.all_gather_object(figures, (peak.extra_bytes(), part.stat().st_size))
    if dist.get_rank() == 0:
        print(*max(figures, key=lambda pair: pair[0] / pair[1]))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
