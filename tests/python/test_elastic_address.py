"""The address of an elastic job, as it passes from one rank or job to the next."""

import ctypes
import gc
import os
import signal
import socket
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import isograd
from elastic import Job, Program, alone, run, wait_until
from nodes import ADDRESSES
from ranks import free_port

# Time for a process that does not wait for the others to get ahead of them.
HEAD_START = 0.5


@pytest.fixture(params=["port", "file"])
def address(request, tmp_path):
    return f"file://{tmp_path}/meeting" if request.param == "file" else ""


def is_served():
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(os.environ["MASTER_PORT"]))) == 0


def await_notice(address=""):
    """Collective. Waits until joiners can find the job."""
    file = Path(address.removeprefix("file://"))
    wait_until((lambda: file.exists() and b"notice" in file.read_bytes()) if address else is_served)
    dist.barrier()


def end_trainers():
    """For a process that has dropped its `Program`."""
    gc.collect()
    if dist.is_initialized():
        dist.destroy_process_group()
    gc.collect()


def train_until_size(program, size):
    while program.trainer.size != size:
        time.sleep(0.01)
        program.train(program.trainer.steps + 1)
    return program.trainer.steps, program.result()


def join(**options):
    program = Program(**options)
    return program.train(program.trainer.steps + 1).trainer.steps, program.result()


def test_ranks_go_on_to_the_next_trainer_at_their_own_pace(tmp_path, address):
    levels = [0, 2, 2, 3, 0, 1, 1]

    def train(rank):
        results = []
        for turn, level in enumerate(levels):
            program = Program(level, address=address).train(2)
            results.append(program.result())
            await_notice(address)
            time.sleep(0 if rank == turn % 3 else HEAD_START)
        return results

    outcomes = run(tmp_path, 3, train, ISOGRAD_TIMEOUT="30")
    assert outcomes == [[alone(tmp_path, 2)] * len(levels)] * 3


@pytest.mark.parametrize("level", [0, 2])
def test_the_next_program_waits_for_a_rank_that_is_still_in_the_last(tmp_path, address, level):
    def first(rank):
        program = Program(0, address=address).train(2)
        await_notice(address)
        wait_until(lambda: rank == 0 or (tmp_path / "next").exists())
        if rank == 1:
            # A recovery that leads to no step does not take the next program in.
            isograd.save(tmp_path / "last", program.trainer)
            time.sleep(HEAD_START)
        return program.trainer.steps

    def second():
        (tmp_path / "next").touch()
        return Program(level, address=address).train(3).result()

    with Job(tmp_path, WORLD_SIZE="2", ISOGRAD_TIMEOUT="30") as job:
        pids = []
        for rank, pid in enumerate(job.found(2, first)):
            assert job.outcome(pid) == 2
            pids.append(job.start(second, RANK=str(rank)))
        assert job.outcomes(pids) == [alone(tmp_path, 3)] * 2


@pytest.mark.parametrize("init", [isograd.init, lambda: dist.init_process_group("gloo")])
def test_the_port_is_free_for_init_as_soon_as_one_rank_has_ended_its_trainer(tmp_path, init):
    def train(rank):
        totals = []
        for turn in range(3):
            program = Program().train(1)
            await_notice()
            wait_until(lambda turn=turn: rank == turn or (tmp_path / f"left-{turn}").exists())
            del program
            end_trainers()
            if rank == turn:
                assert not is_served()
                (tmp_path / f"left-{turn}").touch()
            init()
            dist.all_reduce(total := torch.ones(()))
            totals.append(total.item())
            dist.barrier()
            dist.destroy_process_group()
            (tmp_path / f"done-{turn}-{rank}").touch()
            wait_until(lambda turn=turn: len(list(tmp_path.glob(f"done-{turn}-*"))) == 3)
        return totals

    assert run(tmp_path, 3, train, ISOGRAD_TIMEOUT="30") == [[3] * 3] * 3


@pytest.mark.parametrize("place", [{}, {"RANK": "0", "WORLD_SIZE": "1"}, {"RANK": "0"}])
def test_a_process_joins_a_job_that_goes_on_long_after_a_rank_has_left(tmp_path, address, place):
    def founder(rank):
        program = Program(address=address).train(2)
        await_notice(address)
        if rank == 0:
            return None
        wait_until((tmp_path / "joining").exists)
        time.sleep(HEAD_START)
        return train_until_size(program.train(3), 2)

    def joiner():
        (tmp_path / "joining").touch()
        return join(address=address)

    with Job(tmp_path) as job:
        leaver, stayer = job.found(2, founder)
        job.outcome(leaver)
        pid = job.start(joiner, **{"WORLD_SIZE": "2"} | place if place else {})
        steps, result = job.outcome(pid)
        assert steps >= 3
        assert [job.outcome(stayer)[1], result] == [alone(tmp_path, steps)] * 2


def test_a_new_rank_0_on_another_host_finds_the_job_when_it_goes_on(tmp_path, hosts):
    def enter(host):
        with Path("/var/run/netns", host).open() as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0

    def founder(rank):
        enter(hosts[0])
        program = Program(exact=True).train(2)
        if rank == 0:
            return None
        wait_until((tmp_path / "joining").exists)
        time.sleep(HEAD_START)
        return train_until_size(program.train(3), 2)

    def joiner():
        enter(hosts[1])
        (tmp_path / "joining").touch()
        return join(exact=True)

    settings = {"ISOGRAD_SECRET": "the secret of this job", "ISOGRAD_TIMEOUT": "30"}
    with Job(tmp_path, MASTER_ADDR=ADDRESSES[0], **settings) as job:
        leaver, stayer = job.found(2, founder)
        job.outcome(leaver)
        steps, result = job.outcome(job.start(joiner, RANK="0", WORLD_SIZE="2"))
        assert job.outcome(stayer) == (steps, result) == (steps, alone(tmp_path, steps))


def test_a_new_rank_0_waits_while_the_rank_that_has_the_port_does_not_answer(tmp_path):
    def founder(rank):
        program = Program().train(1)
        await_notice()
        (tmp_path / "running").touch()
        return train_until_size(program, 2)

    with Job(tmp_path) as job:
        pids = job.found(1, founder)
        wait_until((tmp_path / "running").exists)
        os.kill(pids[0], signal.SIGSTOP)
        pids.append(job.start(join, RANK="0", WORLD_SIZE="2"))
        time.sleep(3)  # It gives a store two seconds.
        os.kill(pids[0], signal.SIGCONT)
        steps, result = job.outcome(pids[1])
        assert job.outcome(pids[0]) == (steps, result) == (steps, alone(tmp_path, steps))


def test_a_process_that_waits_in_vain_for_the_last_job_says_so(tmp_path, address):
    def founder(rank):
        program = Program(address=address).train(1)
        await_notice(address)
        wait_until(lambda: rank == 0 or (tmp_path / "done").exists())
        return program.trainer.steps

    with Job(tmp_path) as job:
        leaver, stayer = job.found(2, founder)
        job.outcome(leaver)
        place = {"RANK": "0", "WORLD_SIZE": "2", "ISOGRAD_TIMEOUT": "3"}
        error = job.outcome(job.start(lambda: join(address=address), **place))
        (tmp_path / "done").touch()
        assert job.outcome(stayer) == 1
    assert error.kind == "TimeoutError"
    assert "had neither ended nor begun a step" in error.message
    assert not (tmp_path / "meeting").exists()


def test_data_workers_do_not_keep_the_port(tmp_path):
    def train(rank):
        program = Program().train(1)
        await_notice()
        loader = torch.utils.data.DataLoader(range(4), num_workers=1, persistent_workers=True)
        assert len(list(loader)) == 4
        del program
        end_trainers()
        return is_served()

    assert run(tmp_path, 1, train) == [False]


def test_a_founder_outlives_the_store_of_an_earlier_job(tmp_path):
    port = free_port()

    def earlier_job():
        store = dist.TCPStore("127.0.0.1", port, is_master=True)
        (tmp_path / "served").touch()
        wait_until((tmp_path / "waiting").exists)
        time.sleep(HEAD_START)
        return store.num_keys()

    def founder():
        (tmp_path / "waiting").touch()
        return Program().train(2).result()

    with Job(tmp_path, MASTER_PORT=str(port), WORLD_SIZE="2", ISOGRAD_TIMEOUT="30") as job:
        server = job.start(earlier_job)
        wait_until((tmp_path / "served").exists)
        pids = [job.start(founder, RANK="1")]
        job.outcome(server)
        pids.append(job.start(founder, RANK="0"))
        assert job.outcomes(pids) == [alone(tmp_path, 2)] * 2
