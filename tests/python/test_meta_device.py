"""Models that ShardedDataParallel builds from the meta device."""

import pytest
import torch
from torch import nn, optim

import isograd
from ranks import run_ranks
from sharded import sharded_gradients

X = torch.linspace(-1, 1, 24).view(4, 6)


def on_meta(factory, *arguments):
    with torch.device("meta"):
        return factory(*arguments)


def ordinary(factory, *arguments):
    torch.manual_seed(0)
    return factory(*arguments)


def wrap(module, level=3, **options):
    torch.manual_seed(0)
    optimizer = isograd.ShardedOptimizer(module.parameters(), optim.SGD, lr=0.1)
    units = list(module.children()) if level == 3 else ()
    return isograd.ShardedDataParallel(module, optimizer, units, **options), optimizer


def assert_same(module, expected):
    torch.testing.assert_close(module.state_dict(), expected.state_dict(), rtol=0, atol=0)


class Masked(nn.Linear):
    def __init__(self, kind, device=None):
        super().__init__(6, 6)
        mask = torch.ones(6, 6, device=device).tril()
        if kind == "parameter":
            self.mask = nn.Parameter(mask)
        elif kind == "attribute":
            self.mask = mask
        else:
            dtype = getattr(torch, kind, torch.float32)
            self.register_buffer("mask", mask.to(dtype), persistent=kind != "non-persistent")

    def forward(self, x):
        return nn.functional.linear(x, self.weight * self.mask, self.bias)


def masked(*arguments):
    return nn.Sequential(nn.Linear(6, 6), Masked(*arguments))


@sharded_gradients
def test_a_tensor_that_nothing_wrote_is_named_until_something_does(level, tmp_path):
    def initializer(write_mask):
        def initialize(module):
            module.reset_parameters()
            if isinstance(module, Masked):
                write_mask(module)

        return initialize

    def run(rank):
        for kind in "parameter", "float32", "int64", "uint8", "bool":
            expected = ordinary(masked, kind)
            model, _ = wrap(on_meta(masked, kind), level)
            with pytest.raises(isograd.UsageError, match=r"all of '1\.mask', which"):
                model(X)
            if kind == "parameter":
                isograd.save(tmp_path / "saved", isograd.DistributedDataParallel(expected))
                isograd.load(tmp_path / "saved", model)
            else:
                model.module.load_state_dict(expected.state_dict())
            torch.testing.assert_close(model(X), expected(X))

        for write in lambda m: m.mask[0].fill_(1), lambda m: m.mask.mul_(2):
            model, _ = wrap(on_meta(masked, "parameter"), level, initialize=initializer(write))
            with pytest.raises(isograd.UsageError, match=r"'1\.mask'"):
                model(X)

        with pytest.raises(isograd.UsageError, match=r"'1\.mask'.*non-persistent"):
            wrap(on_meta(masked, "non-persistent"), level)
        in_place = initializer(lambda m: m.mask.data.fill_(1).tril_())
        replace = initializer(lambda m: setattr(m, "mask", nn.Parameter(torch.ones(6, 6).tril())))
        for arguments, initialize in [
            (["non-persistent"], in_place),
            (["non-persistent"], replace),
            (["non-persistent", "cpu"], None),
            (["attribute", "cpu"], None),
            (["parameter"], in_place),
        ]:
            model, _ = wrap(on_meta(masked, *arguments), level, initialize=initialize)
            torch.testing.assert_close(model(X), expected(X))

        with pytest.raises(isograd.UsageError, match=r"replaced '1\.mask'"):
            wrap(on_meta(masked, "parameter"), level, initialize=replace)
        with pytest.warns(UserWarning, match=r"'1\.mask' stays on the meta device"):
            wrap(on_meta(masked, "attribute"), level)

    run_ranks(2, run)


def tied():
    layers = nn.Embedding(6, 6, padding_idx=0), nn.Linear(6, 6), nn.Linear(6, 6)
    layers[1].weight = layers[0].weight
    return nn.Sequential(*layers)


def test_modules_get_the_values_of_an_ordinary_construction():
    def recurrent():
        return nn.Sequential(nn.Linear(6, 6), nn.LSTM(6, 6, bidirectional=True))

    def transformer():
        return nn.Transformer(32, 2, 1, 1, 32, batch_first=True)

    def run(rank):
        assert_same(wrap(on_meta(tied))[0].module, ordinary(tied))

        module, seen = on_meta(recurrent), []
        module[0].bias.register_hook(seen.append)
        model, expected = wrap(module)[0], ordinary(recurrent)
        torch.testing.assert_close(model(X), expected(X))
        model(X)[0].sum().backward()
        assert len(seen) == 1

        # The random numbers come in another order.
        state = wrap(on_meta(transformer))[0].module.state_dict()
        for name, value in ordinary(transformer).state_dict().items():
            if value.dim() > 1:
                assert state[name].std().item() == pytest.approx(value.std().item(), rel=0.1)

    run_ranks(2, run)


@sharded_gradients
def test_rank_0_may_hold_the_real_model(level):
    def factory():
        module = tied().append(Masked("non-persistent"))
        nn.init.constant_(module[2].weight, 0.3)
        return module

    def run(rank):
        module, expected = (on_meta if rank else ordinary)(factory), ordinary(factory)
        model, optimizer = wrap(module, level, init_sync=False, broadcast_buffers=False)
        assert_same(module, expected)
        tokens = torch.arange(6)
        model(tokens.roll(rank)[:3]).square().sum().backward()
        optimizer.step()
        (sum(expected(tokens.roll(r)[:3]).square().sum() for r in range(3)) / 3).backward()
        optim.SGD(expected.parameters(), lr=0.1).step()
        torch.testing.assert_close(module.state_dict(), expected.state_dict())

        with pytest.raises(isograd.UsageError, match="build the real model on rank 0"):
            wrap((ordinary if rank == 1 else on_meta)(tied), level)

    run_ranks(3, run)


def test_a_tie_must_be_on_all_ranks_and_draws_a_warning_if_its_values_are_unclear():
    def wrap(device, is_tied):
        with torch.device(device):
            module = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9, bias=False))
        if is_tied:
            module[1].weight = module[0].weight
        optimizer = isograd.ShardedOptimizer(module.parameters(), torch.optim.SGD, lr=0.1)
        return isograd.ShardedDataParallel(module, optimizer)

    def run(rank):
        with pytest.raises(isograd.UsageError, match=r"tied to '0\.weight', but rank 1"):
            wrap("meta" if rank else "cpu", is_tied=rank == 0)
        weight = wrap("meta" if rank else "cpu", is_tied=True).module[1].weight
        with pytest.warns(UserWarning, match="values of that Embedding"):
            wrap("meta", is_tied=True)
        return weight.tolist()

    first, second = run_ranks(2, run)
    assert first == second
