"""What the tests of the Trainer, Accelerate and Lightning share."""

import contextlib
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import isograd
from ranks import run_ranks

# Wide enough for a matrix to have a shard on each of three ranks.
WIDTH = 96
TOKENS = 128
ROWS_PER_STEP = 12
MICRO_BATCHES = 2
MAX_NORM = 0.5
# With an `eps` this large, AdamW does not hide a gradient of the wrong scale.
ADAM = {"lr": 0.05, "eps": 0.01, "weight_decay": 0.1}

every_level = pytest.mark.parametrize("level", [0, 1, 2, 3])


def launch(size, function):
    """Runs `function(rank)` under a launcher's variables, with no process group yet."""
    environment = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    return run_ranks(size, function, backend=None, environment=environment)


def alone(function):
    """Returns `function()` from a process that no launcher has started."""

    def main(_rank):
        for name in [
            "RANK",
            "LOCAL_RANK",
            "WORLD_SIZE",
            "LOCAL_WORLD_SIZE",
            "MASTER_ADDR",
            "MASTER_PORT",
        ]:
            del os.environ[name]
        return function()

    return launch(1, main)[0]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.linear(x).tanh()


class LanguageModel(nn.Module):
    """Predicts a token from the one before it. Its head is tied to its embedding."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(TOKENS, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.head = nn.Embedding(TOKENS, WIDTH)
        self.head.weight = self.embedding.weight

    def logits(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return x @ self.head.weight.T / 20

    def forward(self, input_ids, labels):
        logits = self.logits(input_ids)
        self.dtype_seen = logits.dtype
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}

    @torch.no_grad()
    def generate(self, prompt):
        """The length depends on the prompt. Like T5's `generate`, it does not call the model."""
        tokens = prompt.tolist()
        for _ in range(1 + tokens[0] % 4):
            tokens.append(int(self.logits(torch.tensor(tokens[-1])).argmin()))
        return tokens


def model_on(device):
    with torch.device(device):
        return LanguageModel()


def rows(count, seed=0):
    tokens = torch.randint(TOKENS, (count, 6), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": row, "labels": row.flip(0)} for row in tokens]


def micro_batch_size():
    return ROWS_PER_STEP // MICRO_BATCHES // int(os.environ.get("WORLD_SIZE", "1"))


def warm_up(optimizer):
    """A scheduler that holds other schedulers, each of which holds the optimizer."""
    schedulers = torch.optim.lr_scheduler
    parts = [schedulers.LinearLR(optimizer, 0.3), schedulers.ExponentialLR(optimizer, 0.7)]
    return schedulers.SequentialLR(optimizer, parts, [1])


def weights_of(model):
    """Collective at level 3."""
    return {name: value.clone() for name, value in model.state_dict().items()}


@contextlib.contextmanager
def expect_level(level, model):
    """Checks at each update inside the block that just what the level names is sharded."""
    seen = set()

    def observe(optimizer, _args, _kwargs):
        own = set(model.parameters())
        parameters = [p for group in optimizer.param_groups for p in group["params"] if p in own]
        if parameters:
            seen.add(
                (
                    isinstance(optimizer, isograd.ShardedOptimizer),
                    any(isograd._C.is_sharded_gradient(p.grad) for p in parameters),
                    all(map(isograd._C.is_sharded_param, own)),
                )
            )

    with register_optimizer_step_pre_hook(observe):
        yield
    assert seen == {(level >= 1, level >= 2, level >= 3)}
    assert dist.is_initialized()


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
