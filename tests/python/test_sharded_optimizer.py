import copy
import gc
import weakref

import pytest
import torch
from torch import nn, optim
from torch.distributed.algorithms.join import Join

import isograd
from ranks import run_ranks
from sharded import WIDTH, ShardedTwins, Stack, every_level, loss_of, rows, wrap


class Lamb(optim.Optimizer):
    """Scales each tensor's step by its norm, and optionally clips by the norm of all."""

    def __init__(self, params, lr=0.1, clip=False):
        super().__init__(params, {"lr": lr, "clip": clip, "shape": torch.tanh})

    @torch.no_grad()
    def step(self, closure=None, boost=1):
        for group in self.param_groups:
            used = [p for p in group["params"] if p.grad is not None]
            group["calls"] = group.get("calls", 0) + 1
            total = sum(p.grad.norm() for p in used) if group["clip"] else 1
            for p in used:
                history = self.state[p].setdefault("history", [])
                history.append(p.grad.norm().item())
                change = group["shape"](p.grad / total) + 0.01 * p
                p.sub_(change * p.norm() / change.norm(), alpha=boost * group["lr"] / len(history))


OPTIMIZERS = [
    (optim.SGD, {"lr": 0.1, "maximize": True}),
    (optim.Adam, {"lr": torch.tensor(0.01), "eps": 1e-3, "weight_decay": 0.1}),
    (optim.Adam, {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.5, "decoupled_weight_decay": True}),
    (optim.AdamW, {"lr": 0.01, "eps": 1e-3, "amsgrad": True, "fused": True}),
    (optim.ASGD, {"lr": 0.1}),
    (optim.Adadelta, {}),
    (optim.Adafactor, {}),
    (optim.Adagrad, {"initial_accumulator_value": 0.1}),
    (optim.Adamax, {"eps": 1e-3}),
    (optim.Muon, {}),
    (optim.NAdam, {"eps": 1e-3}),
    (optim.RAdam, {"lr": 0.1}),
    (optim.RMSprop, {"eps": 1e-3, "centered": True}),
    (optim.Rprop, {}),
    (Lamb, {}),
]


@every_level
def test_every_optimizer_follows_its_plain_form_and_exchanges_state_with_it(level):
    def run(rank):
        for optimizer_class, defaults in OPTIMIZERS:
            bias = optimizer_class is not optim.Muon
            twins = ShardedTwins(level, lambda b=bias: Stack("ab", b), optimizer_class, **defaults)
            twins.train()

            twins.optimizer.consolidate_state_dict(None)
            state, expected = twins.optimizer.state_dict(), twins.plain.state_dict()
            torch.testing.assert_close(state["state"], expected["state"], rtol=1e-4, atol=1e-5)
            assert state["param_groups"] == expected["param_groups"]

            # Each goes back to the other's earlier state.
            expected = copy.deepcopy(expected)
            twins.train(1)
            twins.plain.load_state_dict(state)
            twins.optimizer.load_state_dict(expected)
            twins.train(2)

    run_ranks(3, run)


@every_level
def test_sixteen_ranks_may_outnumber_tensors_and_elements(level):
    def run(rank):
        linear = ShardedTwins(level, lambda: nn.Sequential(nn.Linear(3, 3)), optim.Adam, lr=0.1)
        linear.train(2, lambda model, r: model(rows(r)[:, :3]).square().sum().backward())
        ShardedTwins(level, lambda: Stack("abcdefg"), optim.Adam, lr=0.01, eps=1e-3).train(2)

    run_ranks(16, run, deadline=120)


@pytest.mark.parametrize("optimizer_class", [optim.AdamW, optim.Adamax])
@every_level
def test_groups_schedulers_and_closures_are_those_of_an_ordinary_optimizer(level, optimizer_class):
    def groups(module):
        return [
            {"params": module["a"].named_parameters(), "name": "first"},
            {"params": module["b"].named_parameters(), "weight_decay": 0.5},
        ]

    def run(rank):
        twins = ShardedTwins(level, Stack, optimizer_class, groups, lr=0.01, eps=1e-3)
        assert isinstance(twins.optimizer, optim.Optimizer)
        assert twins.optimizer.param_groups[0]["name"] == "first"
        assert twins.optimizer.param_groups[1]["params"][0] is twins.module["b"].weight
        twins.train(1)
        pairs = (twins.optimizer, twins.module), (twins.plain, twins.reference)
        for optimizer, module in pairs:
            optimizer.add_param_group({"params": module["c"].named_parameters(), "lr": 0.5})
            module.zero_grad()
        schedulers = [optim.lr_scheduler.OneCycleLR(each, 0.02, 6) for each, _ in pairs]
        for _ in range(4):
            twins.train(1)
            for scheduler in schedulers:
                scheduler.step()

        def closure():
            twins.backward()
            return 7

        with torch.no_grad():
            assert twins.optimizer.step(closure) == 7
        twins.plain.step()
        twins.compare()

    run_ranks(3, run)


def test_other_arguments_of_step_reach_the_optimizer():
    def run(rank):
        twins = ShardedTwins(2, Stack, Lamb)
        twins.backward()
        twins.optimizer.step(boost=3)
        twins.plain.step(boost=3)
        twins.compare()

    run_ranks(2, run)


@every_level
def test_sparse_gradients_are_applied(level):
    def run(rank):
        def factory():
            return nn.Sequential(nn.Embedding(500, 20, sparse=True))

        def work(model, rank):
            model(torch.tensor([rank, 7, 499])).square().sum().backward()

        ShardedTwins(level, factory, optim.SGD, lr=0.1).train(3, work)
        if level == 1:
            ShardedTwins(level, factory, optim.SparseAdam, lr=0.1).train(3, work)

    run_ranks(3, run)


def test_the_norm_adds_the_repeated_rows_of_a_narrow_sparse_gradient_in_32_bits():
    def run(rank):
        table = nn.Embedding(4, 1, sparse=True, dtype=torch.float16)
        optimizer = isograd.ShardedOptimizer(table.parameters(), optim.SparseAdam)
        table(torch.tensor([1, 1, 1])).backward(torch.full((3, 1), 2.0**15, dtype=torch.float16))
        assert optimizer.clip_grad_norm(float("inf")).item() == 3 * 2**15

    run_ranks(1, run)


def test_the_state_is_whole_and_current_or_an_error():
    def run(rank):
        twins = ShardedTwins(2, Stack, optim.Adam)
        twins.train(1)
        if rank == 0:
            with pytest.raises(isograd.UsageError, match="consolidate_state_dict"):
                twins.optimizer.state_dict()
        twins.optimizer.consolidate_state_dict(to=1)
        if rank == 1:
            assert twins.optimizer.state_dict()["state"][0]["exp_avg"].shape == (WIDTH, WIDTH)
        twins.optimizer.step()
        for action in twins.optimizer.state_dict, lambda: copy.deepcopy(twins.optimizer):
            with pytest.raises(isograd.UsageError, match="consolidate_state_dict"):
                action()

    run_ranks(2, run)


def test_a_state_that_does_not_fit_changes_nothing():
    def run(rank):
        twins = ShardedTwins(1, Stack, optim.Adam, eps=1e-3)
        twins.train(1)
        state = copy.deepcopy(twins.plain.state_dict())
        state["param_groups"][0]["lr"] = 5
        state["state"][4]["exp_avg"] = torch.zeros(3)
        with pytest.raises(isograd.UsageError, match="exp_avg of parameter 4"):
            twins.optimizer.load_state_dict(state)
        with pytest.raises(isograd.UsageError, match="groups of"):
            twins.optimizer.load_state_dict(optim.Adam(Stack("a").parameters()).state_dict())
        twins.train(2)

    run_ranks(2, run)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@every_level
def test_narrow_weights_that_are_loaded_survive_a_step(level, dtype):
    def run(rank):
        twins = ShardedTwins(level, lambda: Stack().to(dtype), optim.AdamW, lr=0.0)
        torch.manual_seed(9)
        loaded = Stack().to(dtype).state_dict()
        twins.module.load_state_dict(loaded)
        twins.model(rows(rank).to(dtype)).sum().backward()
        twins.optimizer.step()
        torch.testing.assert_close(twins.module.state_dict(), loaded, rtol=0, atol=0)

    run_ranks(2, run)


@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@every_level
def test_the_stock_loss_scaler_skips_on_all_ranks(level, dtype, unscale):
    if unscale and (level, dtype) == (1, torch.float16):
        pytest.skip("GradScaler refuses to unscale whole float16 gradients.")

    def run(rank):
        def factory():
            return nn.Sequential(nn.Embedding(1, 9000, _weight=torch.zeros(1, 9000, dtype=dtype)))

        twins = ShardedTwins(level, factory, optim.SGD, lr=1)
        scaler = torch.amp.GradScaler("cpu", init_scale=64)
        for step, weight in enumerate([-1, -1, -2]):
            factors = torch.ones(9000)
            # Only rank 1 owns the last element, and only rank 0 overflows.
            factors[-1] = torch.inf if (step, rank) == (1, 0) else 1
            twins.optimizer.zero_grad()
            scaler.scale((twins.model(torch.tensor(0)) * factors).sum()).backward()
            if unscale:
                scaler.unscale_(twins.optimizer)
                assert (twins.optimizer.clip_grad_norm(5, "inf") == 1) == (step != 1)
            scaler.step(twins.optimizer)
            scaler.update()
            assert twins.module.state_dict()["0.weight"].eq(weight).all()
        assert scaler.get_scale() == 32

    run_ranks(2, run)


@pytest.mark.parametrize("level", [1, 2])
def test_a_rank_that_has_joined_still_updates_its_share(level):
    def run(rank):
        twins = ShardedTwins(level)
        with Join([twins.model, twins.optimizer]):
            for step in range(rank + 1):
                twins.optimizer.zero_grad()
                loss_of(twins.model, rank, step).backward()
                twins.optimizer.step()
        for step in range(3):
            twins.plain.zero_grad()
            (sum(loss_of(twins.reference, r, step) for r in range(step, 3)) / 3).backward()
            twins.plain.step()
        twins.compare()

    run_ranks(3, run)


def test_a_setting_that_differs_is_named():
    def run(rank):
        twins = ShardedTwins(2, Stack, optim.AdamW)
        twins.backward()
        twins.optimizer.param_groups[0]["betas"] = (0.9, 0.5 if rank else 0.999)
        with pytest.raises(isograd.MismatchError, match=r"rank 1 has betas=\(0.9, 0.5\)"):
            twins.optimizer.step()

    run_ranks(2, run)


def test_what_cannot_be_sharded_is_refused_on_all_ranks():
    def run(rank):
        parameters = list(Stack("a").parameters())
        for optimizer_class, defaults in (optim.LBFGS, {}), (Lamb, {"clip": True}):
            with pytest.raises(isograd.UsageError, match="needs all parameters at once"):
                isograd.ShardedOptimizer(parameters, optimizer_class, **defaults)
        # Only its owner has the bias.
        with pytest.raises(ValueError, match="Muon only supports 2D"):
            isograd.ShardedOptimizer(parameters, optim.Muon)
        with pytest.raises(isograd.UsageError, match="needs a class"):
            isograd.ShardedOptimizer(parameters, optim.Adam(parameters))
        with pytest.raises(ValueError, match="learning rate"):
            isograd.ShardedOptimizer(parameters, optim.Adam, lr=-1)
        ShardedTwins(1).train(1)

    run_ranks(3, run)


def test_the_trial_of_an_optimizer_draws_none_of_the_programs_random_numbers():
    class Noisy(optim.SGD):
        def step(self, closure=None):
            torch.randn(1)

    def run(rank):
        parameters = list(Stack("a").parameters())
        before = torch.get_rng_state()
        isograd.ShardedOptimizer(parameters, Noisy)
        assert torch.equal(torch.get_rng_state(), before)

    run_ranks(1, run)


def test_gradients_that_were_never_averaged_get_a_warning(capfd):
    def run(rank):
        module = Stack("a")
        optimizer = isograd.ShardedOptimizer(module.parameters(), optim.SGD)
        (loss_of(module, rank) * (rank + 1)).backward()
        optimizer.step()

    run_ranks(2, run)
    assert capfd.readouterr().err.count("have different gradients") == 1


@every_level
def test_nothing_outlives_the_model_and_optimizer(level):
    def run(rank):
        module = Stack()
        optimizer = isograd.ShardedOptimizer(module.parameters(), optim.RMSprop)
        model = wrap(module, optimizer, level)
        loss_of(model, rank).backward()
        optimizer.step()
        references = [weakref.ref(each) for each in (model, optimizer, module["a"].weight)]
        del module, optimizer, model
        gc.collect()
        assert [reference() for reference in references] == [None] * 3

    run_ranks(2, run)
