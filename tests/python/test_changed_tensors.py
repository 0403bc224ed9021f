"""Parameters that are resized, converted or aliased between isograd's calls."""

import pytest
import torch
from torch import nn

import isograd
from ranks import run_ranks
from sharded import WIDTH, ShardedTwins, Stack, every_level, loss_of, sharded_gradients, wrap
from twins import batch


def resize_head(module, rows):
    """As transformers' resize_token_embeddings does: the parameters stay, and get other data."""
    module["c"].weight.data = batch(7, rows, (rows, WIDTH)) / 10
    module["c"].bias.data = batch(8, rows, (rows,))


def start_afresh(twins, level):
    """Gives both models a new optimizer, and the sharded one a new wrapper."""
    twins.optimizer = isograd.ShardedOptimizer(twins.module.parameters(), torch.optim.SGD, lr=0.1)
    twins.plain = torch.optim.SGD(twins.reference.parameters(), lr=0.1)
    twins.model = wrap(twins.module, twins.optimizer, level)


def test_a_wrapper_follows_a_resize():
    def work(rank):
        torch.manual_seed(0)
        module, reference = Stack(), Stack()
        reference.load_state_dict(module.state_dict())
        model = isograd.DistributedDataParallel(module, bucket_cap_mb=0.001)
        for step, rows in enumerate([WIDTH, WIDTH, 1, 3 * WIDTH, 3 * WIDTH, 7]):
            for each in (module, reference):
                each.zero_grad()
                if rows != len(each["c"].bias):
                    resize_head(each, rows)
            loss_of(model, rank, step).backward()
            sum(loss_of(reference, other, step) / 3 for other in range(3)).backward()
            for ours, theirs in zip(module.parameters(), reference.parameters(), strict=True):
                torch.testing.assert_close(ours.grad, theirs.grad)

        resize_head(module, 9)
        with pytest.raises(
            isograd.UsageError, match=r"c\.weight was resized.*Set gradients to None"
        ):
            loss_of(model, rank).backward()
        module.zero_grad()
        loss_of(model, rank).backward()
        assert module["c"].bias.grad.shape == (9,)

    run_ranks(3, work)


@every_level
@pytest.mark.parametrize("rows", [3, 3 * WIDTH])
def test_a_resize_after_sharding_is_refused_until_there_is_a_new_optimizer(level, rows):
    def work(rank):
        twins = ShardedTwins(level)
        twins.train(2)
        for each in (twins.module, twins.reference):
            resize_head(each, rows)
        with pytest.raises(isograd.UsageError, match=r"has been resized.*make a new optimizer"):
            twins.train(1)

        start_afresh(twins, level)
        twins.train(2)

    run_ranks(3, work)


@every_level
def test_a_model_with_a_new_head_can_be_wrapped_again(level):
    def work(rank):
        twins = ShardedTwins(level)
        twins.train(1)
        for module in (twins.module, twins.reference):
            torch.manual_seed(1)
            module["c"] = nn.Linear(WIDTH, 3)
        start_afresh(twins, level)
        twins.train(2)

    run_ranks(2, work)


@pytest.mark.parametrize("level", [1, 2])
def test_a_swap_of_memory_is_followed_and_a_late_alias_is_refused(level):
    def work(rank):
        twins = ShardedTwins(level)
        twins.train(1)
        for module in (twins.module, twins.reference):
            a, b = module["a"].weight, module["b"].weight
            a.data, b.data = b.data, a.data
        twins.train(1)
        twins.module["a"].weight.data = twins.module["b"].weight.data
        with pytest.raises(isograd.UsageError, match="share memory"):
            twins.train(1)

    run_ranks(2, work)


def test_a_resize_during_backward_overruns_nothing():
    def work(rank):
        module = Stack()
        model = isograd.DistributedDataParallel(module)
        loss_of(model, rank).backward()
        module.zero_grad()
        module["c"].weight.register_hook(lambda gradient: resize_head(module, 50 * WIDTH))
        with pytest.raises(RuntimeError, match="resized during a backward pass"):
            loss_of(model, rank).backward()

    run_ranks(2, work)


def test_a_sharded_weight_cannot_become_another_view_of_itself():
    def work(rank):
        twins = ShardedTwins(3)
        weight = twins.module["b"].weight
        with twins.model.gathered():
            weight.data = weight.data.t()
        with pytest.raises(isograd.UsageError, match=r"a view of itself.*Assign a clone"):
            twins.train(1)

        with twins.model.gathered(), torch.no_grad():
            weight.data = weight.data.clone()
        twins.reference.load_state_dict(twins.module.state_dict())
        start_afresh(twins, 3)
        twins.train(2)

    run_ranks(3, work)


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("before_update", [False, True])
def test_a_change_of_dtype_is_followed(level, before_update):
    class Converting(Stack):
        def forward(self, x):
            return super().forward(x.to(self["a"].weight.dtype))

    def work(rank):
        twins = ShardedTwins(level, Converting, torch.optim.SGD, lr=0.1)
        twins.backward()
        if not before_update:
            twins.update()
        for each in (twins.module, twins.reference):
            each.double()
        if before_update:
            twins.update()
        twins.reference.load_state_dict(twins.module.state_dict())
        twins.tolerance = 1e-12
        twins.train(2)

    run_ranks(3, work)


class Transposed(Stack):
    """Layer c has layer a's weight, transposed: as a second parameter, or in forward."""

    def __init__(self, second_parameter):
        super().__init__("ab")
        self.transposed = nn.Parameter(self["a"].weight.t()) if second_parameter else None

    def forward(self, x):
        weight = self["a"].weight.t() if self.transposed is None else self.transposed
        return super().forward(x) @ weight


@every_level
def test_two_parameters_on_the_same_memory_are_refused(level):
    def work(rank):
        with pytest.raises(isograd.UsageError, match=r"share memory.*use one parameter"):
            ShardedTwins(level, lambda: Transposed(second_parameter=True)).train(1)

        torch.manual_seed(0)
        twins = ShardedTwins(min(level, 2), lambda: Transposed(second_parameter=False))
        if level == 3:
            twins.model = isograd.ShardedDataParallel(twins.module, twins.optimizer, [twins.module])
        twins.train(2)

    run_ranks(3, work)


@every_level
def test_interleaved_views_of_one_buffer_are_trained(level):
    def make():
        module = Stack()
        fused = torch.randn(WIDTH, 2 * WIDTH) / 10
        module["a"].weight = nn.Parameter(fused[:, :WIDTH])
        module["b"].weight = nn.Parameter(fused[:, WIDTH:])
        return module

    run_ranks(3, lambda rank: ShardedTwins(level, make).train(2))


@sharded_gradients
def test_zeroed_gradients_pass_to_a_new_wrapper(level):
    def work(rank):
        twins = ShardedTwins(level)
        twins.train(1)
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
        twins.model = wrap(twins.module, twins.optimizer, level)
        twins.optimizer.zero_grad(set_to_none=False)
        scaler.scale(loss_of(twins.model, rank)).backward()
        scaler.step(twins.optimizer)
        twins.plain.zero_grad()
        sum(loss_of(twins.reference, other) / 3 for other in range(3)).backward()
        twins.plain.step()
        twins.compare()

        twins.optimizer.zero_grad(set_to_none=False)
        twins.optimizer = isograd.ShardedOptimizer(
            reversed(list(twins.module.parameters())), torch.optim.SGD, lr=0.1
        )
        twins.plain = torch.optim.SGD(twins.reference.parameters(), lr=0.1)
        twins.model = wrap(twins.module, twins.optimizer, level)
        loss_of(twins.model, rank).backward()
        twins.plain.zero_grad()
        sum(loss_of(twins.reference, other) / 3 for other in range(3)).backward()
        twins.update()

    run_ranks(3, work)
