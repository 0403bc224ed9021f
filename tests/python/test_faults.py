"""Faults as a Python program meets them. The C++ tests have the details of each."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import isograd
from isograd import dist_autograd, rpc
from ranks import run_ranks
from workers import run_workers

TRANSPORTS = pytest.mark.parametrize("transport", ["auto", "gloo"])


def train(model, rank, steps, rate=0.01):
    optimizer = torch.optim.SGD(model.parameters(), rate)
    for step in range(steps):
        optimizer.zero_grad()
        model(torch.full((2, 3), rank + step % 3.0)).tanh().sum().backward()
        optimizer.step()


@TRANSPORTS
def test_another_learning_rate_is_named_unless_the_check_is_off(transport):
    def check(rank):
        rate = 0.02 if rank == 1 else 0.01
        train(isograd.DistributedDataParallel(nn.Linear(3, 3), check_drift=False), rank, 100, rate)
        with pytest.raises(isograd.MismatchError, match="weight has drifted on rank 1:"):
            train(isograd.DistributedDataParallel(nn.Linear(3, 3)), rank, 100, rate)

    run_ranks(3, check, environment={"ISOGRAD_TRANSPORT": transport})


def test_replicas_of_a_pipeline_that_drift_are_named():
    def check(rank):
        pipeline = isograd.Pipeline([nn.Linear(3, 3), nn.Linear(3, 3)], nn.MSELoss(), stages=2)
        if (pipeline.stage, pipeline.replica) == (1, 1):
            dict(pipeline.named_parameters())["1.bias"].data[1] += 1
        with pytest.raises(isograd.MismatchError, match=r"1\.bias has drifted on rank 3:"):
            for _ in range(100):
                pipeline.forward_backward(torch.ones(2, 3), torch.ones(2, 3))

    run_ranks(4, check)


@TRANSPORTS
def test_a_gradient_that_is_not_finite_gets_one_warning(transport, capfd):
    def check(rank):
        model = isograd.DistributedDataParallel(nn.Linear(3, 3))
        model.module.bias.register_hook(lambda gradient: gradient / (rank - 2))
        for _ in range(3):
            model.zero_grad()
            model(torch.ones(3)).sum().backward()
        dist.new_group()  # It passes through the coordinator, behind the warning.

    run_ranks(3, check, environment={"ISOGRAD_TRANSPORT": transport})
    assert capfd.readouterr().err.count("gradient of bias is not finite on rank 2,") == 3


def test_a_frozen_rank_is_named_in_backward_and_in_a_remote_call():
    def check(rank):
        model = isograd.DistributedDataParallel(nn.Linear(3, 3))
        ids = [None] * 3
        dist.all_gather_object(ids, os.getpid())
        rpc.init_rpc(f"w{rank}")
        dist.barrier()
        if rank == 2:
            os.kill(os.getpid(), signal.SIGSTOP)
        with pytest.raises(isograd.PeerError, match=r"Rank 2 on .* was frozen or cut off for 3 s"):
            train(model, rank, 1)
        with pytest.raises(isograd.PeerError, match=r'"w2" \(rank 2\) was frozen'):
            rpc.rpc_sync("w2", min, (1, 2))
        assert rpc.rpc_sync(1 - rank, min, (1, 2)) == 1
        rpc.shutdown()
        if rank == 0:
            os.kill(ids[2], signal.SIGKILL)

    variables = {"ISOGRAD_PEER_TIMEOUT": "3", "WORLD_SIZE": "3"}
    run_ranks(3, check, environment=variables, may_die=[2])


def interrupted(wait):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        wait()


WAITS = {
    "all_reduce": lambda model: dist.all_reduce(torch.ones(1)),
    "work": lambda model: dist.all_reduce(torch.ones(1), async_op=True).wait(),
    "recv": lambda model: dist.recv(torch.ones(1), 1),
    "new_group": lambda model: dist.new_group(),
    "backward": lambda model: train(model, 0, 1),
}


@TRANSPORTS
@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_wait_and_the_others_hear_of_it(wait, transport, tmp_path):
    def check(rank):
        model = isograd.DistributedDataParallel(nn.Linear(3, 3))
        if rank == 0:
            interrupted(lambda: WAITS[wait](model))
            (tmp_path / "done").touch()
        while not (tmp_path / "done").exists():
            time.sleep(0.01)
        with pytest.raises(isograd.PeerError, match="Rank 0 was interrupted in"):
            dist.new_group()

    run_ranks(2, check, environment={"ISOGRAD_TRANSPORT": transport})


def test_ctrl_c_ends_the_wait_for_a_rank_that_never_comes():
    def check(rank):
        os.environ["WORLD_SIZE"] = os.environ["LOCAL_WORLD_SIZE"] = "3"
        interrupted(isograd.init)

    run_ranks(2, lambda rank: check(rank) if rank == 0 else None, backend=None)
    run_ranks(2, lambda rank: check(rank) if rank == 1 else None, backend=None)


def test_a_handler_that_does_not_raise_leaves_the_wait_alone():
    def check(rank):
        heard = []
        signal.signal(signal.SIGINT, lambda *_: heard.append(rank))
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        time.sleep(1.5 * rank)
        dist.barrier()
        return heard

    assert run_ranks(2, check) == [[0], [1]]


@rpc.functions.async_execution
def never():
    return torch.futures.Future()


def slow_backward(value):
    value = value * 2
    value.register_hook(lambda _: time.sleep(2))
    return value


def test_ctrl_c_ends_the_waits_of_rpc_and_calls_go_on():
    def check(rank):
        if rank == 1:
            return
        interrupted(lambda: rpc.rpc_sync(1, never, timeout=3))
        interrupted(rpc.rpc_async(1, never, timeout=3).wait)
        interrupted(rpc.remote(0, never, timeout=3).local_value)
        with dist_autograd.context() as context:
            loss = rpc.rpc_sync(1, slow_backward, (torch.ones(1, requires_grad=True),))
            interrupted(lambda: dist_autograd.backward(context, [loss]))
        assert rpc.rpc_sync(1, min, (1, 2)) == 1

    run_workers(2, check)
