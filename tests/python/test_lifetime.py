"""Starting, splitting, forking and ending process groups."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import isograd
from isograd._groups import comm_of
from ranks import free_port, run_ranks

PROGRAMS = Path(__file__).parent / "programs"


def sum_of_ranks(group=None):
    tensor = torch.tensor([dist.get_rank() + 1])
    dist.all_reduce(tensor, group=group)
    return tensor.item()


@pytest.mark.parametrize("default", ["isograd", "gloo"])
def test_new_groups_overlap_and_end_separately(default):
    def run(rank):
        members = [[0, 1], [1, 2], [0, 2], [2]]
        groups = [dist.new_group(ranks, backend="isograd") for ranks in members]
        for ranks, group in zip(members, groups, strict=True):
            if rank in ranks:
                assert sum_of_ranks(group) == sum(ranks) + len(ranks)
                last = torch.tensor([rank])
                dist.broadcast(last, ranks[-1], group)
                assert last.item() == ranks[-1]
                dist.destroy_process_group(group)
        assert sum_of_ranks() == 6

    run_ranks(3, run, backend=default)


def test_ranks_blocked_in_different_groups_get_an_error():
    def run(rank):
        groups = [dist.new_group(), dist.new_group()]
        with pytest.raises(isograd.MismatchError):
            sum_of_ranks(groups[rank])

    run_ranks(2, run)


def test_destroyed_group_refuses_calls():
    def run(_):
        group = dist.new_group()
        dist.destroy_process_group(group)
        with pytest.raises(isograd.UsageError, match="destroyed"):
            group.allreduce([torch.ones(1)])

    run_ranks(2, run)


def test_init_can_be_repeated_and_leaves_nothing_open():
    def run(rank):
        open_files = []
        for _ in range(4):
            assert isograd.init(timeout=timedelta(seconds=40)) is dist.group.WORLD
            assert (dist.get_rank(), dist.get_world_size(), sum_of_ranks()) == (rank, 3, 6)
            assert comm_of(dist.new_group()).timeout == timedelta(seconds=40)
            with pytest.raises(isograd.UsageError, match="already exists"):
                isograd.init()
            dist.destroy_process_group()
            open_files.append(len(list(Path("/proc/self/fd").iterdir())))
        assert open_files[-1] <= open_files[0]

    run_ranks(3, run, backend=None)


def test_init_gives_other_backends_a_store(tmp_path):
    def run(rank):
        isograd.init(f"file://{tmp_path}/meeting", rank=1 - rank, world_size=2)
        return dist.get_rank(), sum_of_ranks(dist.new_group(backend="gloo"))

    assert run_ranks(2, run, backend=None) == [(1, 3), (0, 3)]


def test_init_alone_is_a_world_of_one_unless_variables_are_half_set():
    def run(_):
        for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT"):
            del os.environ[name]
        with pytest.raises(isograd.UsageError, match="MASTER_ADDR"):
            isograd.init()
        del os.environ["MASTER_ADDR"]
        isograd.init()
        assert (dist.get_world_size(), sum_of_ranks()) == (1, 1)

    run_ranks(1, run, backend=None)


def test_backend_works_in_torchs_debug_mode(tmp_path):
    def run(rank):
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        dist.init_process_group("isograd", f"file://{tmp_path}/store", rank=rank, world_size=2)
        assert sum_of_ranks() == sum_of_ranks(dist.new_group()) == 3

    run_ranks(2, run, backend=None)


class Communicating(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        try:
            return sum_of_ranks()
        except isograd.UsageError as error:
            return str(error)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_forked_workers_cannot_use_or_harm_the_group():
    def run(_):
        isograd.init()
        for _epoch in range(3):
            pending = dist.all_reduce(torch.ones(10**5), async_op=True)
            loader = DataLoader(
                Communicating(), None, num_workers=4, multiprocessing_context="fork"
            )
            for message in loader:
                assert "forked process" in message
                assert sum_of_ranks() == 3
            pending.wait()

    run_ranks(2, run, backend=None)


def run_program(*command):
    done = subprocess.run(
        [str(word) for word in command],
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("launcher", ["isograd", "torchrun"])
def test_groups_start_again_under_a_launcher(launcher):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    command = {
        "isograd": ["isograd", "run", "-n", 2, sys.executable],
        "torchrun": [*torchrun, f"--master-port={free_port()}", "--nproc-per-node=2"],
    }[launcher]
    assert run_program(*command, PROGRAMS / "restart.py").count("summed 3") == 2 * 4


def test_exit_with_calls_in_flight_is_clean(tmp_path):
    assert "9 clean exits" in run_program(sys.executable, PROGRAMS / "abrupt_exit.py", 9, tmp_path)
