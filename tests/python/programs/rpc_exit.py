"""Ends with functions running, callbacks pending and references alive."""

import time

import torch
import torch.distributed as dist

import isograd
from isograd import rpc

other = 1 - isograd.init().rank()
rpc.init_rpc(f"w{1 - other}")
kept = rpc.remote(other, torch.ones, (3,)), rpc.RRef(torch.ones(3))
kept[0].to_here()
futures = [rpc.rpc_async(other, time.sleep, (0.05,)).then(lambda _: kept) for _ in range(100)]
dist.barrier()
