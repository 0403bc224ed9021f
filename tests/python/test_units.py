"""Which modules shard_parameters="auto" chooses, and what a wrapper's repr says about them."""

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

import isograd
from isograd._blocks import repeated_blocks
from ranks import run_ranks


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList([nn.Linear(10, 10), nn.Linear(10, 10)])

    def forward(self, x, expert):
        return x + self.experts[expert](x).tanh()


class LanguageModel(nn.Module):
    """Has 1,000 elements in a tied embedding, 440 in its blocks and 20 in a norm."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(100, 10)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.norm = nn.LayerNorm(10)
        self.head = nn.Linear(10, 100, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens, expert):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, expert)
        return self.head(self.norm(x))


def names_of_blocks(model):
    names = {module: name for name, module in model.named_modules()}
    return [names[block] for block in repeated_blocks(model)]


def test_the_blocks_are_the_outermost_repeated_modules_with_parameters():
    assert names_of_blocks(LanguageModel()) == ["blocks.0", "blocks.1"]
    transformer = nn.Transformer(4, 2, 2, 2, 4, batch_first=True)
    assert names_of_blocks(transformer) == [
        f"{side}.layers.{index}" for side in ("encoder", "decoder") for index in range(2)
    ]
    mixed = nn.Sequential(nn.Embedding(2, 2), nn.ReLU(), Block(), nn.ReLU(), Block())
    assert names_of_blocks(mixed) == ["2", "4"]
    assert names_of_blocks(nn.Linear(2, 2)) == []


def test_a_container_is_never_a_block_and_a_reused_block_comes_once():
    stages = nn.ModuleList(nn.ModuleList([Block(), Block()]) for _ in range(2))
    assert names_of_blocks(stages) == ["0.0", "0.1", "1.0", "1.1"]
    first, second = Block(), Block()
    twice = nn.ModuleDict(
        {"a": nn.ModuleList([first, second]), "b": nn.ModuleList([second, first])}
    )
    assert repeated_blocks(twice) == [first, second]


def test_auto_shards_everything_and_gathers_one_block_at_a_time():
    def is_gathered(module):
        try:
            next(module.parameters()).sum()
        except RuntimeError:
            return False
        return True

    def loss_of(model, rank):
        # The ranks choose different experts, which is fine inside a unit.
        return model(torch.arange(5) + rank, rank % 2).logsumexp(1).mean()

    def run(rank):
        torch.manual_seed(0)
        module, reference, seen = LanguageModel(), LanguageModel(), []
        reference.load_state_dict(module.state_dict())
        optimizer = isograd.ShardedOptimizer(module.parameters(), optim.SGD, lr=0.5)
        with pytest.raises(isograd.UsageError, match='a list of submodules or "auto"'):
            isograd.ShardedDataParallel(module, optimizer, "all")
        model = isograd.ShardedDataParallel(module, optimizer, "auto")
        parts = [module.embedding, *module.blocks, module.norm]
        module.blocks[1].register_forward_pre_hook(lambda *_: seen.extend(map(is_gathered, parts)))

        loss_of(model, rank).backward()
        optimizer.step()
        assert seen == [True, False, True, True]
        assert not any(map(is_gathered, parts))
        (sum(loss_of(reference, each) for each in range(3)) / 3).backward()
        optim.SGD(reference.parameters(), lr=0.5).step()
        assert_close(module.state_dict(), reference.state_dict())

    run_ranks(3, run)


def test_repr_says_what_is_sharded_and_why_the_rest_is_whole():
    def run(rank):
        def summary(model):
            # It is local, so one rank alone can ask.
            lines = repr(model).split("\n  (module)")[0].splitlines() if rank == 0 else [""]
            return [line.strip() for line in lines[1:]]

        def sharded(module, units, parameters=None, **options):
            optimizer = isograd.ShardedOptimizer(parameters or module.parameters(), optim.SGD)
            return summary(isograd.ShardedDataParallel(module, optimizer, units, **options))

        module = LanguageModel()
        model = isograd.DistributedDataParallel(module, reduce_dtype=torch.bfloat16)
        summaries = [summary(model)]
        _optimizer = isograd.ShardedOptimizer(module.blocks.parameters(), optim.SGD)
        summaries += [summary(model), sharded(module, ())]
        summaries.append(sharded(LanguageModel(), "auto", param_dtype=torch.bfloat16))

        module = LanguageModel()
        module._ddp_params_and_buffers_to_ignore = ["blocks.0.experts.0.bias"]
        module.norm.bias.requires_grad_(False)
        units = [*module.blocks, module.embedding, module.head]
        return [*summaries, sharded(module, units, [*module.blocks[1].parameters()])]

    assert run_ranks(2, run)[0] == [
        [
            "sharding level 0 on 2 ranks, reduce_dtype=torch.bfloat16",
            "whole: all weights and gradients",
        ],
        [
            "sharding level 1 on 2 ranks, reduce_dtype=torch.bfloat16",
            "sharded optimizer state: 440 of 1,460 elements",
            "whole: all weights and gradients",
        ],
        [
            "sharding level 2 on 2 ranks",
            "sharded gradients and optimizer state: 1,460 of 1,460 elements",
            "whole: all weights, since shard_parameters is empty",
        ],
        [
            "sharding level 3 on 2 ranks, param_dtype=torch.bfloat16",
            "sharded gradients and optimizer state: 1,460 of 1,460 elements",
            "sharded weights: 1,460 of 1,460 elements, in 3 units",
        ],
        [
            "sharding level 3 on 2 ranks",
            "sharded gradients and optimizer state: 220 of 1,450 elements",
            "sharded weights: 430 of 1,460 elements, in 4 units",
            "whole weights, tied across units: embedding.weight (1,000 elements)",
            "whole gradients, in no optimizer: embedding.weight and 4 more (1,220 elements)",
            "whole weights and gradients, ignored: blocks.0.experts.0.bias (10 elements)",
            "whole weights, in no unit: norm.weight and 1 more (20 elements)",
        ],
    ]


def test_a_recurrent_layer_that_flattens_its_weights_stays_sharded(monkeypatch):
    def flatten_as_on_a_gpu(layer):
        with torch.no_grad():
            for parameter in layer.parameters():
                parameter.set_(parameter.clone())

    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(4, 4)

        def forward(self, x):
            self.lstm.flatten_parameters()
            return self.lstm(x)[0]

    def run(rank):
        module = Recurrent()
        optimizer = isograd.ShardedOptimizer(module.parameters(), torch.optim.SGD)
        model = isograd.ShardedDataParallel(module, optimizer, [module])
        model(torch.ones(3, 4)).sum().backward()
        assert all(map(isograd._C.is_sharded_param, module.parameters()))

    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", flatten_as_on_a_gpu)
    run_ranks(2, run)
