"""One rank fails inside a step. The step is aborted on all ranks, and training goes on."""

import contextlib
import re
import resource
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.checkpoint import checkpoint

import isograd
from isograd import fairscale
from ranks import run_ranks
from sharded import ShardedTwins, Stack, every_level, loss_of, rows


def raises_on(culprit, error):
    if dist.get_rank() == culprit:
        return pytest.raises(error)
    return pytest.raises(isograd.StepAbortedError, match=f"threw on rank {culprit}")


def fail_on(culprit):
    def fail(*arguments):
        if dist.get_rank() == culprit:
            raise MemoryError

    return fail


@every_level
def test_an_exception_in_forward_aborts_the_step(level):
    def work(rank):
        twins = ShardedTwins(level)
        twins.train(2)
        for culprit, layer in enumerate("abc"):
            with (
                twins.module[layer].register_forward_hook(fail_on(culprit)),
                raises_on(culprit, MemoryError),
            ):
                loss_of(twins.model, rank).backward()
            assert all(parameter.grad is None for parameter in twins.module.parameters())
            twins.train(1)

        with pytest.raises(KeyError):
            twins.model(rows(rank), "ax")
        twins.train(1)

    run_ranks(3, work)


@every_level
def test_an_exception_in_forward_clears_other_wrappers_too_and_says_so(level, capfd):
    def work(rank):
        twins, other = ShardedTwins(level), ShardedTwins(2)
        twins.backward()
        other.backward()
        with twins.module["b"].register_forward_hook(fail_on(1)), raises_on(1, MemoryError):
            loss_of(twins.model, rank).backward()
        assert all(parameter.grad is None for parameter in other.module.parameters())
        other.train(1)
        twins.train(1)

    run_ranks(2, work)
    assert "start again from the step's first micro-batch" in capfd.readouterr().err


def test_an_exception_aborts_once_through_nested_wrappers_and_not_in_evaluation():
    def work(rank):
        twins = ShardedTwins(1)
        outer = nn.Linear(100, 100)
        outer.register_forward_hook(lambda module, inputs, output: twins.model(output))
        outer = isograd.DistributedDataParallel(outer)
        with twins.module["b"].register_forward_hook(fail_on(1)):
            with raises_on(1, MemoryError):
                outer(rows(rank)).sum().backward()
            if rank == 1:
                with torch.no_grad(), pytest.raises(MemoryError):
                    outer(rows(rank))
        twins.train(1)

        def recomputed(model, rank):
            # Recomputation ends with an exception of torch's own, which is no failure.
            checkpoint(model, rows(rank), use_reentrant=False).square().sum().backward()

        twins.train(2, recomputed)

    run_ranks(3, work)


@every_level
def test_track_aborts_a_backward_pass_that_throws_in_the_loss(level):
    def work(rank):
        twins = ShardedTwins(level)
        loss = loss_of(twins.model, rank)
        loss.register_hook(fail_on(2))
        with raises_on(2, MemoryError):
            twins.model.track(loss * 1).backward()
        twins.train(1)

        def without_rank_1(model, rank):
            loss = loss_of(model, rank)
            loss = loss.detach() if rank == 1 else loss
            if model is twins.model:
                model.track(loss).backward()
            elif rank != 1:
                loss.backward()

        twins.train(2, without_rank_1)

    run_ranks(3, work)


@contextlib.contextmanager
def memory_limited_to(room):
    used = re.search(r"VmSize:\s+(\d+)", Path("/proc/self/status").read_text())[1]
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (int(used) * 1024 + room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def test_a_lack_of_memory_to_gather_aborts_the_step():
    def work(rank):
        # Too large for any free block of malloc's heaps.
        module = nn.Sequential(nn.Linear(4200, 4200, bias=False))
        optimizer = isograd.ShardedOptimizer(module.parameters(), torch.optim.SGD, lr=0.1)
        model = isograd.ShardedDataParallel(module, optimizer, module)
        x = torch.full((4200,), rank + 1.0)
        # The first abort starts threads, which take address space too.
        with pytest.raises(RuntimeError, match=r"shapes|size"):
            model(x[1:])

        def limit():
            return memory_limited_to(32 << 20) if rank == 1 else contextlib.nullcontext()

        with limit(), raises_on(1, RuntimeError):
            model(x)
        loss = model(x).sum()
        with limit(), raises_on(1, RuntimeError):
            loss.backward()
        model(x).sum().backward()
        assert optimizer.clip_grad_norm(1, float("inf")) == 1.5

    run_ranks(2, work)


def test_a_lack_of_memory_to_send_a_bucket_aborts_the_step():
    def work(rank):
        # Weights and gradients of this size are in pools, which have their address space already.
        module = nn.Sequential(*(nn.Linear(3072, 3072) for _ in range(2)))
        optimizer = isograd.ShardedOptimizer(module.parameters(), torch.optim.SGD, lr=0.1)
        model = isograd.ShardedDataParallel(module, optimizer, module)
        x = torch.full((3072,), rank + 1.0)
        model(x).sum().backward()
        norm = optimizer.clip_grad_norm(float("inf"))

        # Adding to the gradients takes memory for the reduced ranges.
        loss = model(x).sum()
        limit = memory_limited_to(12 << 20) if rank == 1 else contextlib.nullcontext()
        with limit, raises_on(1, RuntimeError):
            loss.backward()
        model(x).sum().backward()
        assert optimizer.clip_grad_norm(float("inf")) == norm

    run_ranks(2, work)


def test_a_communication_hook_that_fails_aborts_the_step():
    def work(rank):
        def hook(faults, bucket):
            future = allreduce_hook(None, bucket)
            future.wait()
            return None if rank in faults else future

        module, reference, faults = Stack(), Stack(), {1}
        model = isograd.DistributedDataParallel(module, bucket_cap_mb=0.001)
        model.register_comm_hook(faults, hook)
        with raises_on(1, isograd.UsageError):
            loss_of(model, rank).backward()
        assert all(parameter.grad is None for parameter in module.parameters())

        faults.clear()
        loss_of(model, rank).backward()
        reference.load_state_dict(module.state_dict())
        sum(loss_of(reference, other) / 3 for other in range(3)).backward()
        torch.testing.assert_close(module["a"].weight.grad, reference["a"].weight.grad)

    run_ranks(3, work)


def test_a_change_of_the_model_that_is_refused_leaves_the_job_alive():
    def work(rank):
        twins = ShardedTwins(1)
        twins.module.extra = nn.Parameter(torch.empty(2, device="meta"))
        with pytest.raises(isograd.UsageError, match="extra"):
            twins.train(1)
        del twins.module.extra
        twins.train(2)

    run_ranks(2, work)


def test_reduce_after_a_synchronised_pass_changes_nothing():
    def work(rank):
        # FairScale's wrapper has buckets of 25 MiB, and only a second one makes the first early.
        module = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(2)))
        optimizer = fairscale.OSS(module.parameters(), torch.optim.SGD, lr=0.1)
        model = fairscale.ShardedDataParallel(module, optimizer)
        model(torch.ones(2048)).sum().backward()
        norm = optimizer.clip_grad_norm(float("inf"))
        model.reduce()
        assert optimizer.clip_grad_norm(float("inf")) == norm > 0

    run_ranks(2, work)
