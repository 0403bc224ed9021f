"""Asynchronous calls, messages, and what happens when ranks disagree, are late or die."""

import os
import pickle
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import isograd
from ranks import run_ranks

BRIEF = timedelta(milliseconds=100)


def wait_for_go(rank):
    dist.recv(torch.zeros(1), rank, tag=99)


def say_go(rank):
    dist.send(torch.zeros(1), rank, tag=99)


def test_work_is_pending_until_the_other_rank_calls():
    def run(rank):
        tensor = torch.full((3,), rank + 1.0)
        if rank == 1:
            wait_for_go(0)
            dist.all_reduce(tensor)
            return
        work = dist.all_reduce(tensor, async_op=True)
        future = work.get_future()
        doubled = future.then(lambda done: done.value()[0] * 2)
        with pytest.raises(isograd.TimeoutError, match="all_reduce #1 has not ended after 100 ms"):
            work.wait(BRIEF)
        assert not work.is_completed()
        assert not future.done()

        say_go(1)
        assert work.wait()
        assert work.is_completed()
        assert future.value()[0] is tensor
        assert work.result()[0] is tensor
        assert doubled.wait().tolist() == [6, 6, 6]

    run_ranks(2, run)


def test_callback_may_wait_for_another_collective():
    def again(done):
        return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0]

    def run(rank):
        if rank == 1:
            wait_for_go(0)
        future = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(again)
        if rank == 0:
            say_go(1)
        return future.wait().item()

    assert run_ranks(2, run) == [4, 4]


@pytest.mark.parametrize("transport", ["auto", "gloo"])
def test_messages(transport):
    def run(rank):
        right, left = (rank + 1) % 3, (rank - 1) % 3
        sends = [dist.isend(torch.tensor([rank, tag]), right, tag=tag) for tag in (1, 2)]
        inbox = torch.zeros(2, dtype=torch.long)
        for tag in (2, 1):
            assert dist.recv(inbox, left, tag=tag) == left
            assert inbox.tolist() == [left, tag]
        for send in sends:
            send.wait()

        outgoing, incoming = torch.arange(1e6) + rank, torch.zeros(10**6)
        batch = [dist.P2POp(dist.isend, outgoing, right), dist.P2POp(dist.irecv, incoming, left)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        assert torch.equal(incoming, torch.arange(1e6) + left)

        if rank == 0:
            senders = {dist.recv(inbox, tag=7): inbox[0].item() for _ in range(2)}
            assert senders == {1: 10, 2: 20}
        else:
            dist.send(torch.tensor([10 * rank, 0]), 0, tag=7)

    run_ranks(3, run, environment={"ISOGRAD_TRANSPORT": transport})


def test_mismatch_reaches_the_work_the_future_and_later_calls():
    def run(rank):
        work = dist.all_reduce(torch.ones(4 + rank), async_op=True)
        for call in (work.get_future().wait, work.wait, dist.barrier):
            with pytest.raises(isograd.MismatchError, match=r"4 float32.*5 float32"):
                call()

    run_ranks(2, run)


def test_dead_rank_is_named():
    def run(rank):
        dist.barrier()
        if rank == 2:
            wait_for_go(0)
            wait_for_go(1)
            os.kill(os.getpid(), signal.SIGKILL)
        say_go(2)
        with pytest.raises(isograd.PeerError, match=r"[Rr]ank 2"):
            dist.all_reduce(torch.ones(1))

    run_ranks(3, run, may_die=[2])


@pytest.mark.parametrize("transport", ["auto", "gloo"])
def test_monitored_barrier_names_the_late_rank(transport):
    def run(rank):
        group = dist.group.WORLD
        group.monitored_barrier(timedelta(seconds=30))
        with pytest.raises(isograd.TimeoutError, match="rank 2 had not come to monitored_barrier"):
            if rank == 2:
                wait_for_go(0)
            group.monitored_barrier(timedelta(seconds=1))

    run_ranks(3, run, environment={"ISOGRAD_TRANSPORT": transport})


def test_timeout_of_one_call_fails_the_job():
    def run(rank):
        options = dist.BarrierOptions()
        options.timeout = BRIEF
        with pytest.raises(
            isograd.TimeoutError, match=r"barrier #1 timed out on rank 0 after 0\.1"
        ):
            if rank == 1:
                wait_for_go(0)
            dist.group.WORLD.barrier(options).wait()

    run_ranks(2, run)


@pytest.mark.parametrize("call", ["barrier", "monitored_barrier"])
def test_a_timeout_of_zero_is_zero(call):
    def run(rank):
        options = dist.BarrierOptions()
        options.timeout = timedelta(0)
        with pytest.raises(isograd.TimeoutError, match="fter 0 s"):
            if rank == 1:
                # Unlike a blocking call, this is not taken for a deadlock.
                dist.irecv(torch.zeros(1), 0).wait(timedelta(seconds=20))
            elif call == "barrier":
                dist.group.WORLD.barrier(options).wait()
            else:
                dist.group.WORLD.monitored_barrier(options.timeout)

    run_ranks(2, run)


def test_errors_can_be_caught_as_builtin_ones_and_pickled():
    with pytest.raises(ValueError, match="both rank and world_size") as caught:
        isograd.init(rank=0)
    assert isinstance(caught.value, RuntimeError)
    assert type(pickle.loads(pickle.dumps(caught.value))) is isograd.UsageError
