"""The state that the benchmarks of checkpoints save: a model after one step of AdamW."""

import math

import sharders
import torch
from torch import nn

_LAYERS = 16
#: A float32 weight, and AdamW's two moments.
_BYTES_PER_PARAMETER = 12


def trained(sharder: sharders.Sharder, megabytes: int, group: object = None) -> sharders.Sharded:
    """Collective. Its checkpoint has about that many megabytes."""
    width = math.isqrt(megabytes * 10**6 // (_BYTES_PER_PARAMETER * _LAYERS))
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(_LAYERS)))
    sharded = sharder(model, list(model), group)
    sharders.step(sharded, lambda wrapped: wrapped(torch.ones(2, width)).square().mean())
    return sharded
