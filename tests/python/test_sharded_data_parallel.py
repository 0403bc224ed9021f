import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import isograd
from ranks import run_ranks
from sharded import WIDTH, ShardedTwins, Stack, every_level, loss_of, rows, sharded_gradients


@pytest.mark.parametrize("backend", ["isograd", "gloo"])
@every_level
def test_ranks_may_route_differently_inside_a_module(level, backend):
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = Stack("xy")

        def forward(self, x, route):
            return self.experts(x, route)

    def run(rank):
        twins = ShardedTwins(level, Mixture)
        for routes in ["x", "y"], ["xy", "yx"], ["x", ""], ["xy", "xy"]:

            def work(model, rank, routes=routes):
                model(rows(rank).requires_grad_(), routes[rank]).square().sum().backward()

            twins.train(2, work)

    run_ranks(2, run, backend=backend)


@pytest.mark.parametrize("reentrant", [False, True])
@every_level
def test_checkpoints_may_span_and_repeat_modules(level, reentrant):
    class Recomputed(Stack):
        def forward(self, x):
            x = super().forward(x, "a")
            for route in "bc", "b":
                x = checkpoint(super().forward, x, route, use_reentrant=reentrant)
            return x

    run_ranks(3, lambda rank: ShardedTwins(level, Recomputed).train())


@every_level
def test_a_frozen_narrow_base_trains_a_wide_adapter(level):
    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.base = nn.Linear(WIDTH, WIDTH, dtype=torch.bfloat16).requires_grad_(False)
            self.adapter = nn.Linear(WIDTH, WIDTH)

        def forward(self, x):
            return self.base(x.bfloat16()).float() + self.adapter(x)

    def run(rank):
        def trainable(module):
            return [p for p in module.parameters() if p.requires_grad]

        ShardedTwins(level, lambda: nn.Sequential(Adapted(), Adapted()), groups=trainable).train()

    run_ranks(3, run)


@sharded_gradients
def test_any_zero_grad_clears(level):
    def run(rank):
        twins = ShardedTwins(level, foreach=True)
        for owner in twins.optimizer, twins.model, twins.module:
            for to_none in True, False:

                def work(model, rank, owner=owner, to_none=to_none):
                    if model is twins.model:
                        loss_of(model, 7).backward()
                        with model.no_sync():
                            loss_of(model, 8).backward()
                        owner.zero_grad(to_none)
                    with model.no_sync():
                        loss_of(model, rank, 1).backward()
                    loss_of(model, rank, 2).backward()

                twins.train(1, work)

    run_ranks(2, run)


@sharded_gradients
def test_stock_code_cannot_read_or_scale_a_sharded_gradient(level):
    def run(rank):
        twins = ShardedTwins(level)
        twins.backward()
        parameters = list(twins.model.parameters())
        gradient = parameters[0].grad
        for use in (
            lambda: nn.utils.clip_grad_norm_(parameters, 1),
            lambda: nn.utils.clip_grad_norm_(parameters, 1, foreach=True),
            lambda: nn.utils.clip_grad_value_(parameters, 1),
            lambda: gradient.data.div_(2),
            gradient.numpy,
            lambda: repr(gradient),
            lambda: torch.save(gradient, io.BytesIO()),
            lambda: optim.Adam(parameters).step(),
        ):
            with pytest.raises(RuntimeError, match="clip_grad_norm"):
                use()
        with pytest.raises((RuntimeError, ValueError)):
            dist.all_reduce(gradient)
        expected = nn.utils.clip_grad_norm_(twins.reference.parameters(), 0.1)
        torch.testing.assert_close(twins.optimizer.clip_grad_norm(0.1), expected)
        twins.update()

    run_ranks(2, run)


@sharded_gradients
def test_a_backward_that_throws_reaches_the_others_with_its_class(level):
    def fail(gradient):
        raise KeyError

    def run(rank):
        twins = ShardedTwins(level)
        hidden = twins.model(rows(rank), "a")
        if rank == 1:
            hidden.register_hook(fail)
        with pytest.raises(KeyError if rank == 1 else isograd.StepAbortedError):
            twins.model(hidden, "bc").sum().backward()
        twins.train()

    run_ranks(3, run)


def test_released_weights_raise_and_gathered_ones_can_be_edited():
    def run(rank):
        twins = ShardedTwins(3)
        weight = twins.module["b"].weight
        for use in (
            weight.sum,
            weight.detach().numpy,
            weight.tolist,
            lambda: repr(weight),
            lambda: copy.deepcopy(weight),
            lambda: torch.save(weight, io.BytesIO()),
            lambda: twins.module["b"].forward(rows(0)),
        ):
            with pytest.raises(RuntimeError, match=r"parameter b\.\w+ is sharded"):
                use()
        for whole in twins.model, twins.module:
            with pytest.raises((isograd.UsageError, RuntimeError), match=r"copied|is sharded"):
                copy.deepcopy(whole)
        with twins.model.gathered(twins.module["b"]):
            weight.data.mul_(2)
        twins.reference["b"].weight.data.mul_(2)
        twins.train()
        with torch.inference_mode():
            torch.testing.assert_close(twins.model(rows(0)), twins.reference(rows(0)))
        twins.train()

    run_ranks(3, run)


def test_a_forward_that_throws_releases_its_weights():
    def run(rank):
        twins = ShardedTwins(3)
        with pytest.raises(RuntimeError, match="shapes"):
            twins.model(torch.zeros(1, 1))
        twins.train()

    run_ranks(2, run)


def test_another_order_names_the_modules():
    def run(rank):
        twins = ShardedTwins(3)
        with pytest.raises(isograd.MismatchError, match=r"0 calls the module b, .* the module c"):
            twins.model(rows(rank), "acb" if rank else "abc")

    run_ranks(2, run)


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(300, 64)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(64, 2, 128, dropout=0, batch_first=True) for _ in range(2)
        )
        self.norm = nn.BatchNorm1d(5, track_running_stats=False)
        self.head = nn.Linear(64, 300, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return {"logits": self.head(self.norm(x))}


def train_like_one_process(model, optimizer, reference):
    plain = optim.SGD(reference.parameters(), lr=0.1)
    for step in range(3):

        def loss(net, rank, step=step):
            tokens = torch.arange(10).view(2, 5) * (rank + 1) + step
            return net(tokens)["logits"].square().mean()

        optimizer.zero_grad()
        loss(model, dist.get_rank()).backward()
        optimizer.step()
        plain.zero_grad()
        (sum(loss(reference, rank) for rank in range(3)) / 3).backward()
        plain.step()
    torch.testing.assert_close(model.module.state_dict(), reference.state_dict())


@pytest.mark.parametrize("with_root", [False, True])
def test_listed_modules_may_nest_and_share_weights(with_root):
    def run(rank):
        torch.manual_seed(0)
        module = Language()
        reference = copy.deepcopy(module)
        listed = [*module.blocks, module.blocks[0].linear1]
        listed += [module] if with_root else [module.embedding, module.head]
        optimizer = isograd.ShardedOptimizer(module.parameters(), optim.SGD, lr=0.1)
        model = isograd.ShardedDataParallel(module, optimizer, listed)
        assert isograd._C.is_sharded_param(module.head.weight) == with_root
        train_like_one_process(model, optimizer, reference)

    run_ranks(3, run)


def test_a_model_on_the_meta_device_is_built_a_module_at_a_time():
    def run(rank):
        with torch.device("meta"):
            module = Language()
        most_whole = 0

        def initialize(part):
            nonlocal most_whole
            real = [p for p in module.blocks.parameters() if not p.is_meta]
            most_whole = max(most_whole, sum(not isograd._C.is_sharded_param(p) for p in real))
            for parameter in part.parameters(recurse=False):
                parameter.normal_(std=0.1)

        torch.manual_seed(rank)
        optimizer = isograd.ShardedOptimizer(module.parameters(), optim.SGD, lr=0.1)
        model = isograd.ShardedDataParallel(module, optimizer, module.blocks, initialize=initialize)
        assert most_whole == len(list(module.blocks[0].parameters()))
        assert module.head.weight is module.embedding.weight

        reference = Language()
        torch.manual_seed(0)
        with torch.no_grad():
            # A tied weight keeps the values from its first module.
            reference.head.weight = nn.Parameter(reference.head.weight.clone())
            reference.apply(initialize)
            reference.head.weight = reference.embedding.weight
        train_like_one_process(model, optimizer, reference)

    run_ranks(3, run)


def test_reset_parameters_gives_the_values_of_an_ordinary_construction():
    def factory():
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 2))

    def run(rank):
        with torch.device("meta"):
            module = factory()
            bare = nn.Sequential(nn.ParameterList([torch.zeros(3)]))
        optimizer = isograd.ShardedOptimizer(module.parameters(), optim.Adafactor)
        torch.manual_seed(rank)
        isograd.ShardedDataParallel(module, optimizer, [module[0], module[2]])
        torch.manual_seed(0)
        torch.testing.assert_close(module.state_dict(), factory().state_dict(), rtol=0, atol=0)
        with pytest.raises(isograd.UsageError, match="initialize"):
            isograd.ShardedDataParallel(
                bare, isograd.ShardedOptimizer(bare.parameters(), optim.SGD)
            )

    run_ranks(2, run)


@every_level
def test_a_compiled_model_equals_an_eager_one(level):
    def run(rank):
        twins = ShardedTwins(level)
        twins.model = torch.compile(twins.model, backend="aot_eager")
        twins.train()

    run_ranks(2, run, deadline=180)


def test_bad_arguments_are_named():
    def run(rank):
        module = Language()
        optimizer = isograd.ShardedOptimizer(module.parameters(), optim.SGD)
        for arguments, message in (
            ((optim.SGD(module.parameters()),), "needs a ShardedOptimizer"),
            ((optimizer, True), "list of submodules"),
            ((optimizer, [nn.Linear(1, 1)]), "not in the model"),
            ((optimizer, [module.blocks]), "never called"),
            (([optimizer, optimizer],), "several of the optimizers"),
        ):
            with pytest.raises(isograd.UsageError, match=message):
                isograd.ShardedDataParallel(module, *arguments)
        with pytest.raises(isograd.UsageError, match="sharded gradients"):
            isograd.ShardedDataParallel(module, optimizer).register_comm_hook(None, print)

    run_ranks(1, run)
