"""A small model with every kind of split layer, and comparisons with its unsplit twin."""

import torch
from torch import nn
from torch.testing import assert_close

from isograd import _C

VOCABULARY = 23
PLAN = {
    "embedding": "embedding_rowwise",
    "blocks.*.up": "colwise",
    "blocks.*.gate": "colwise",
    "blocks.*.scale": "replicated_with_grad_allreduce",
    "blocks.*.down": "rowwise",
}


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = nn.Parameter(torch.tensor([1.5]))

    def forward(self, x):
        return x * self.factor


class Block(nn.Module):
    """No number of ranks up to 6 divides its width."""

    def __init__(self, outer_dropout, inner_dropout):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.up, self.gate, self.scale = nn.Linear(8, 13), nn.Linear(8, 13), Scale()
        self.inner, self.down = nn.Dropout(inner_dropout), nn.Linear(13, 8)
        self.outer = nn.Dropout(outer_dropout)

    def forward(self, x):
        y = self.norm(x)
        return x + self.outer(self.down(self.inner(self.scale(self.up(y).tanh() * self.gate(y)))))


class Net(nn.Module):
    def __init__(self, outer_dropout=0.0, inner_dropout=0.0):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 8, padding_idx=20)
        self.blocks = nn.Sequential(*(Block(outer_dropout, inner_dropout) for _ in range(2)))
        self.head = nn.Linear(8, VOCABULARY)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens)))


def net(seed=0, **options):
    torch.manual_seed(seed)
    return Net(**options).double()


def tokens(seed, rows=4):
    return torch.randint(VOCABULARY, (rows, 5), generator=torch.Generator().manual_seed(seed))


def cross_entropy(logits, targets):
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def loss_of(model, batch):
    return cross_entropy(model(batch), batch.roll(1, 1))


def own_part(parameter, whole):
    split = _C.split_of(parameter)
    return whole.narrow(split[0], split[1], parameter.shape[split[0]]) if split else whole


def assert_same_gradients(model, twin, **tolerances):
    for (name, parameter), whole in zip(model.named_parameters(), twin.parameters(), strict=True):
        assert (parameter.grad is None) == (whole.grad is None), name
        if whole.grad is not None:
            expected = own_part(parameter, whole.grad)
            assert_close(parameter.grad, expected, msg=lambda m, n=name: f"{n}: {m}", **tolerances)
