"""Ranks with unequal numbers of batches, under sharding."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.optim import lr_scheduler

import isograd
from ranks import run_ranks
from sharded import WIDTH, ShardedTwins, Stack, every_level, loss_of, rows


def warm_up_and_decay(optimizer):
    phases = [
        lr_scheduler.LinearLR(optimizer, 0.5, total_iters=2),
        lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    ]
    return lr_scheduler.SequentialLR(optimizer, phases, [2])


@every_level
@pytest.mark.parametrize("scales", [False, True])
def test_epochs_with_a_scheduler_clipping_and_a_scaler_follow_one_process(level, scales):
    # Each rank comes last once, and one has no batch at all in the first epoch.
    epochs = [(0, 2, 4), (3, 1, 2), (1, 3, 3)]

    def loss(model, rank, step):
        # The overflow comes after a rank has joined.
        return loss_of(model, rank, step) * (torch.inf if scales and (rank, step) == (2, 2) else 1)

    def work(rank):
        twins = ShardedTwins(level)
        scaler = torch.amp.GradScaler("cpu", 8.0, growth_interval=2, enabled=scales)
        scheduler, plain_scheduler = map(warm_up_and_decay, (twins.optimizer, twins.plain))
        for counts in epochs:
            with Join([twins.model, twins.optimizer]):
                for step in range(counts[rank]):
                    twins.optimizer.zero_grad()
                    with twins.model.no_sync():
                        scaler.scale(loss(twins.model, rank, step + 10)).backward()
                    scaler.scale(loss(twins.model, rank, step)).backward()
                    if step % 2:
                        scaler.unscale_(twins.optimizer)
                        twins.optimizer.clip_grad_norm(0.1)
                    scaler.step(twins.optimizer)
                    scaler.update()
                    scheduler.step()

            for step in range(max(counts)):
                twins.plain.zero_grad()
                running = [other for other in range(3) if step < counts[other]]
                total = sum(loss(twins.reference, r, s) for r in running for s in (step, step + 10))
                (total / 3).backward()
                if step % 2:
                    nn.utils.clip_grad_norm_(twins.reference.parameters(), 0.1)
                if total.isfinite():
                    twins.plain.step()
                plain_scheduler.step()
            twins.compare()
            assert scheduler.get_last_lr() == plain_scheduler.get_last_lr()
        return scaler.state_dict()

    first, *others = run_ranks(3, work)
    assert others == [first, first]


def test_stock_clipping_at_level_1_reaches_the_shards_of_a_rank_that_has_joined():
    def work(rank):
        twins = ShardedTwins(1)
        with Join([twins.model, twins.optimizer], divide_by_initial_world_size=False):
            for model, optimizer in [(twins.model, twins.optimizer)] * rank:
                loss_of(model, 0).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.01)
                optimizer.step()
        loss_of(twins.reference, 0).backward()
        nn.utils.clip_grad_norm_(twins.reference.parameters(), 0.01)
        twins.plain.step()
        twins.compare()

    run_ranks(2, work)


@pytest.mark.parametrize("transport", ["auto", "gloo"])
def test_evaluation_with_sharded_weights_may_take_any_number_of_calls(transport):
    def work(rank):
        twins = ShardedTwins(3)
        # As `generate` does, one of them bypasses the wrapper.
        for model in (twins.model, twins.module):
            twins.train(2)
            twins.backward()
            with torch.no_grad(), twins.model.join():
                for step in range(2 * rank):
                    x = rows(rank, step)
                    torch.testing.assert_close(model(x), twins.reference(x))
            twins.update()
        twins.train(1)

    run_ranks(3, work, environment={"ISOGRAD_TRANSPORT": transport})


@every_level
@pytest.mark.parametrize("moment", ["forward", "backward"])
def test_a_step_can_be_aborted_and_repeated_after_a_rank_has_joined(level, moment):
    def fail(*arguments):
        raise MemoryError

    def work(rank):
        twins = ShardedTwins(level)
        twins.train(2)
        twins.optimizer.zero_grad()
        with Join([twins.model, twins.optimizer]):
            if rank > 0:
                layer = twins.module["b"]
                hooks = {
                    "forward": layer.register_forward_hook,
                    "backward": layer.weight.register_hook,
                }
                hook = hooks[moment](fail if rank == 1 else lambda *arguments: None)
                with hook, pytest.raises(MemoryError if rank == 1 else isograd.StepAbortedError):
                    loss_of(twins.model, rank).backward()
                loss_of(twins.model, rank).backward()
                twins.optimizer.step()
        twins.plain.zero_grad()
        sum(loss_of(twins.reference, other) / 3 for other in (1, 2)).backward()
        twins.plain.step()
        twins.train(1)

    run_ranks(3, work)


class Boosted(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self, closure=None, rate=0.0):
        for parameter in self.param_groups[0]["params"]:
            parameter.sub_(parameter.grad, alpha=rate)


def test_the_calls_of_two_optimizers_may_interleave_and_have_arguments():
    def work(rank):
        torch.manual_seed(0)
        module, reference = Stack("ab"), Stack("ab")
        reference.load_state_dict(module.state_dict())
        optimizers = [isograd.ShardedOptimizer(m.parameters(), Boosted) for m in module.values()]
        model = isograd.ShardedDataParallel(module, optimizers)
        with model.join(divide_by_initial_world_size=False):
            if rank == 1:
                loss_of(model, 0).backward()
                for optimizer in optimizers:
                    optimizer.clip_grad_norm(0.5)
                for optimizer in reversed(optimizers):
                    optimizer.step(rate=0.3)
        loss_of(reference, 0).backward()
        for layer in reference.values():
            nn.utils.clip_grad_norm_(layer.parameters(), 0.5)
        Boosted(reference.parameters()).step(rate=0.3)
        torch.testing.assert_close(module.state_dict(), reference.state_dict())

    run_ranks(2, work)


class Talking(nn.Linear):
    def forward(self, x):
        dist.all_reduce(torch.ones(4))
        return super().forward(x)


@every_level
def test_join_throws_before_a_forward_pass_that_has_a_collective(level):
    def build():
        module = Stack()
        module["b"] = Talking(WIDTH, WIDTH)
        return module

    def work(rank):
        model = ShardedTwins(level, build).model
        with (
            pytest.raises(RuntimeError, match="exhausted"),
            model.join(throw_on_early_termination=True),
        ):
            for _ in range(2 + rank):
                loss_of(model, rank).backward()
        if level == 3:
            with model.gathered(), torch.no_grad():
                model(rows(rank), "a") if rank == 0 else None
        dist.barrier()

    run_ranks(2, work)


def test_a_model_with_sharded_weights_must_come_first():
    def work(rank):
        twins = ShardedTwins(3)
        with (
            pytest.raises(isograd.UsageError, match="must be the first"),
            Join([twins.optimizer, twins.model]),
        ):
            loss_of(twins.model, rank)
        with Join([twins.model, twins.optimizer]):
            loss_of(twins.model, rank)

    run_ranks(2, work)
