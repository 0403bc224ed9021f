import ctypes
import mmap
import os
from pathlib import Path

import pytest
import torch
from torch import nn, optim
from torch.multiprocessing.reductions import StorageWeakRef

import isograd
from ranks import run_ranks
from sharded import Stack, wrap


def test_the_whole_weights_are_freed_before_the_first_step():
    def run(rank):
        module = Stack()
        storages = [StorageWeakRef(each.untyped_storage()) for each in module.parameters()]
        optimizer = isograd.ShardedOptimizer(module.parameters(), optim.AdamW)
        assert not any(each.expired() for each in storages)
        wrap(module, optimizer, 3)
        assert all(each.expired() for each in storages)

    run_ranks(2, run)


@pytest.mark.skipif("MALLOC_TRIM_THRESHOLD_" in os.environ, reason="malloc has other settings")
def test_freed_gradients_and_weights_do_not_stay_resident():
    layers, width = 32, 512

    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    def sizes_in_training(width):
        module = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
        optimizer = isograd.ShardedOptimizer(module.parameters(), optim.SGD)
        model = wrap(module, optimizer, 3)
        sizes = []
        for _ in range(4):
            optimizer.zero_grad()
            model(torch.randn(4, width)).sum().backward()
            sizes.append(resident_bytes())
            optimizer.step()
        return sizes

    def run(rank):
        sizes_in_training(128)
        ctypes.CDLL(None).malloc_trim(0)
        before = resident_bytes()
        return (max(sizes_in_training(width)) - before) / (layers * width**2)

    # Half of the weights and half of the gradients are 4 bytes per parameter.
    assert max(run_ranks(2, run)) < 6
