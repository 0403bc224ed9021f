"""Waits end when they should and not before, and descriptors and shared memory are not wasted."""

import contextlib
import os
import resource
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from tqdm import tqdm

import isograd
from ranks import run_ranks

GLOO = {"ISOGRAD_TRANSPORT": "gloo"}


@pytest.mark.parametrize("ends_by", ["time-out", "Ctrl-C"])
@pytest.mark.parametrize("is_connected", [False, True])
def test_init_does_not_hang_on_a_frozen_store(ends_by, is_connected):
    def work(rank):
        ready, tell = os.pipe()
        if (server := os.fork()) == 0:
            store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
            os.write(tell, str(store.port).encode())
            signal.pause()
        try:
            address = f"tcp://127.0.0.1:{os.read(ready, 10).decode()}"
            threading.Timer(0.5 * is_connected, os.kill, [server, signal.SIGSTOP]).start()
            time.sleep(0.1)
            if ends_by == "Ctrl-C":
                threading.Timer(1, os.kill, [os.getpid(), signal.SIGINT]).start()
            limit = timedelta(seconds=1 if ends_by == "time-out" else 1000)
            with pytest.raises(
                isograd.TimeoutError if ends_by == "time-out" else KeyboardInterrupt
            ):
                isograd.init(address, rank=1, world_size=2, timeout=limit)
        finally:
            os.kill(server, signal.SIGKILL)
            os.waitpid(server, 0)

    run_ranks(1, work, backend=None)


@pytest.mark.parametrize("is_daemon", [False, True])
def test_a_call_that_another_thread_makes_late_is_no_deadlock(is_daemon):
    def work(rank):
        side = dist.new_group()
        dist.barrier(side)
        late = threading.Timer(1.5, dist.barrier, [side])
        late.daemon = is_daemon
        late.start() if rank else dist.barrier(side)
        dist.barrier()
        if rank:
            late.join()

    run_ranks(2, work)


def test_a_deadlock_is_found_beside_library_threads_and_once_other_threads_have_ended():
    def work(rank):
        side = dist.new_group()
        loader = iter(torch.utils.data.DataLoader(range(100), num_workers=1))
        next(loader)
        threading.Timer(1, int).start()
        with tqdm(), pytest.raises(isograd.MismatchError, match="wait for each other"):
            dist.barrier(side if rank else None)

    run_ranks(2, work)


def open_descriptors():
    return len(list(Path("/proc/self/fd").iterdir())) - 1


def test_a_gloo_group_needs_no_more_descriptors_than_torchs_own():
    def work(rank):
        def cost(backend):
            dist.barrier(dist.new_group(backend=backend))
            before = open_descriptors()
            for _ in range(5):
                dist.barrier(dist.new_group(backend=backend))
            return (open_descriptors() - before) // 5

        assert cost("isograd") <= cost("gloo")

    run_ranks(3, work, environment=GLOO)


@contextlib.contextmanager
def descriptors_left(count):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_descriptors() + count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


# A group takes about 5, so the last one finds each possible remainder.
@pytest.mark.parametrize("left", range(40, 45))
@pytest.mark.parametrize("short_rank", [0, 1])
def test_running_out_of_descriptors_for_a_group_is_named_on_all_ranks(short_rank, left):
    def work(rank):
        groups = []
        with (
            descriptors_left(left if rank == short_rank else 500),
            pytest.raises(isograd.PeerError, match=f"Rank {short_rank} .* ulimit -n"),
        ):
            while True:
                groups.append(dist.new_group())
        assert len(groups) > 3

    run_ranks(2, work, environment=GLOO)


def test_destroying_groups_or_raising_the_limit_makes_room_for_more():
    def work(rank):
        with descriptors_left(40):
            for _ in range(20):
                group = dist.new_group()
                dist.barrier(group)
                dist.destroy_process_group(group)
                del group
        groups = [dist.new_group() for _ in range(20)]
        dist.barrier(groups[-1])

    run_ranks(2, work, environment=GLOO)


@pytest.mark.parametrize("left", [2, 12, 24, 32, 60])
@pytest.mark.parametrize("transport", ["auto", "gloo"])
def test_init_works_or_names_the_lack_of_descriptors(left, transport):
    def work(rank):
        with descriptors_left(left if rank == 0 else 500):
            try:
                isograd.init(timeout=timedelta(seconds=2 if left < 24 else 30))
            except isograd.Error as error:
                return str(error)
            dist.barrier()
        return "works"

    outcome = run_ranks(2, work, backend=None, environment={"ISOGRAD_TRANSPORT": transport})[0]
    assert "ulimit -n" in outcome or outcome == "works"
    assert left not in (2, 60) or (outcome == "works") == (left == 60)


def test_shared_memory_is_used_again_under_a_limit_on_file_sizes():
    def work(rank):
        resource.setrlimit(resource.RLIMIT_FSIZE, (64 << 20, -1))
        isograd.init()
        model = isograd.DistributedDataParallel(nn.Linear(512, 512))
        for _ in range(80):
            model.zero_grad()
            model(torch.ones(512)).sum().backward()
            # A gradient that is held makes the next step allocate a new bucket.
            held = model.module.weight.grad
        received = torch.zeros_like(held)
        dist.recv(received, 0) if rank else dist.send(held, 1)
        assert rank == 0 or received.equal(held)

    run_ranks(2, work, backend=None)


def test_a_signals_handler_does_not_run_in_the_middle_of_a_long_wait():
    def run(rank):
        total, seen = torch.ones(1), []
        signal.signal(signal.SIGALRM, lambda *_: seen.append(total.item()))
        dist.barrier()
        if rank == 0:
            signal.setitimer(signal.ITIMER_REAL, 0.15)
        else:
            time.sleep(1)
        dist.all_reduce(total)
        return seen

    assert run_ranks(2, run) == [[2], []]
