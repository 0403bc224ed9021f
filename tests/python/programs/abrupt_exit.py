"""Usage: abrupt_exit.py RUNS FOLDER

Forks pairs of ranks that go through the interpreter's whole shutdown with calls in flight.
"""

import gc
import os
import signal
import sys
import time

import torch
import torch.distributed as dist

import isograd


def be_rank(path, rank, run):
    signal.alarm(20)
    isograd.init(f"file://{path}", rank=rank, world_size=2)
    if rank == run % 3:
        time.sleep(0.05)
    # The memory of a NumPy array, and a callback, need the GIL to be released.
    dist.all_reduce(torch.from_numpy(torch.ones(10**6).numpy()), async_op=True)
    work = dist.all_reduce(torch.ones(10**6), async_op=True)
    work.get_future().then(lambda _: time.sleep(0.02))
    dist.irecv(torch.ones(1), 1 - rank).get_future().then(lambda _: None)
    sys.exit(0)


gc.freeze()  # Shortens each shutdown.
runs = int(sys.argv[1])
folder = sys.argv[2]
for run in range(runs):
    children = [os.fork() or be_rank(f"{folder}/{run}", rank, run) for rank in range(2)]
    statuses = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
    assert statuses == [0, 0], f"run {run} ended with {statuses}"
print(f"{runs} clean exits")
