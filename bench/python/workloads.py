"""The models and batches of bench/workloads.cpp, and a convolutional one."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

_WORDS = 8192
_TOKENS = 64
_WIDTH = 384
_HEADS = 6
#: The layers and widths of deep, and of its forms that show how costs grow.
SCALES = {"base": (100, 160), "10 × elements": (100, 510), "10 × tensors": (1000, 160)}
_DEEP = {"deep": (100, 64), **SCALES}


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    inputs: torch.Tensor
    targets: torch.Tensor
    loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

    def to(self, device: torch.device) -> "Workload":
        moved = self.model.to(device), self.inputs.to(device), self.targets.to(device)
        return Workload(*moved, self.loss)


class _TransformerLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_in = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH))
        self.attention_out = nn.Linear(_WIDTH, _WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(_WIDTH),
            nn.Linear(_WIDTH, 4 * _WIDTH),
            nn.GELU(),
            nn.Linear(4 * _WIDTH, _WIDTH),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.attention_in(x).unflatten(2, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.attention_out(mixed.transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(x))


class _Gpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Parameter(torch.randn(_WORDS, _WIDTH) * 0.02)
        self.positions = nn.Parameter(torch.randn(_TOKENS, _WIDTH) * 0.02)
        self.layers = nn.Sequential(*(_TransformerLayer() for _ in range(6)), nn.LayerNorm(_WIDTH))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.layers(nn.functional.embedding(tokens, self.words) + self.positions)
        return nn.functional.linear(x, self.words).flatten(0, 1)


class _SplittableLayer(nn.Module):
    """The rows of the attention's first matrix go by head, so a range of them is whole heads."""

    def __init__(self, layer: _TransformerLayer) -> None:
        super().__init__()
        self.attention_in, self.attention_out = layer.attention_in, layer.attention_out
        self.mlp = layer.mlp
        for each in self.attention_in[1].parameters():
            each.data = torch.unflatten(each.data, 0, (3, _HEADS, -1)).transpose(0, 1).flatten(0, 2)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.attention_in(x).unflatten(2, (-1, 3, _WIDTH // _HEADS))
        q, k, v = heads.permute(3, 0, 2, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.attention_out(mixed.transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(x))


class SplittableGpt(nn.Module):
    """The function and weights of the gpt workload's model, in modules that a plan can name."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.words = nn.Embedding(_WORDS, _WIDTH)
        self.positions = model.positions
        self.layers = nn.Sequential(*map(_SplittableLayer, model.layers[:-1]))
        self.norm = model.layers[-1]
        self.head = nn.Linear(_WIDTH, _WORDS, bias=False)
        self.words.weight = self.head.weight = model.words

    def forward(self, tokens: torch.Tensor) -> Any:
        x = self.layers(self.words(tokens) + self.positions[: tokens.size(1)])
        return self.head(self.norm(x).flatten(0, 1))


def make_workload(name: str, rank: int) -> Workload:
    """The model is the same on every call and every rank. The batch depends on the rank."""
    torch.manual_seed(0)
    data = torch.Generator().manual_seed(rank + 1)

    def regression(layers: list[nn.Module], rows: int, inputs: int, outputs: int) -> Workload:
        x, y = (torch.randn(rows, width, generator=data) for width in (inputs, outputs))
        return Workload(nn.Sequential(*layers), x, y, nn.functional.mse_loss)

    match name:
        case "tiny":
            layers = [nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh()]
            return regression([*layers, nn.Linear(256, 8)], 64, 64, 8)
        case _ if name in _DEEP:
            depth, width = _DEEP[name]
            pairs = ((nn.Linear(width, width), nn.LayerNorm(width)) for _ in range(depth))
            return regression([part for pair in pairs for part in pair], 32, width, width)
        case "wide":
            layers = [part for _ in range(6) for part in (nn.Linear(2048, 2048), nn.ReLU())]
            return regression(layers, 16, 2048, 2048)
        case "conv":
            layers = []
            for index, widths in enumerate(itertools.pairwise((3, 64, 128, 256, 256, 512, 512))):
                layers += [nn.Conv2d(*widths, 3, stride=1 + index % 2, padding=1), nn.ReLU()]
            model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(512 * 4 * 4, 10))
            x, y = (torch.randn(sizes, generator=data) for sizes in ((4, 3, 32, 32), (4, 10)))
            return Workload(model, x, y, nn.functional.mse_loss)
        case "gpt":
            x, y = (torch.randint(_WORDS, (2, _TOKENS), generator=data) for _ in range(2))
            return Workload(_Gpt(), x, y.flatten(), nn.functional.cross_entropy)
    raise ValueError(f"There is no workload named {name}.")


def in_blocks(model: nn.Module) -> tuple[nn.Module, list[nn.Module]]:
    """The same layers, with the modules whose parameters are sharded one at a time."""
    if isinstance(model, _Gpt):
        return model, [*model.layers[:-1], model]
    layers = list(model.children())
    length = 20 if len(layers) > 20 else 2
    blocks: list[nn.Module] = [
        nn.Sequential(*layers[start : start + length]) for start in range(0, len(layers), length)
    ]
    return nn.Sequential(*blocks), blocks


class _GptStage(nn.Module):
    """Both stages have the embedding."""

    def __init__(self, model: _Gpt, layers: slice) -> None:
        super().__init__()
        self.words = model.words
        self.positions = None if layers.start else model.positions
        self.layers = model.layers[layers]

    def forward(self, x: torch.Tensor) -> Any:
        if self.positions is None:
            return nn.functional.linear(self.layers(x), self.words)
        return self.layers(nn.functional.embedding(x, self.words) + self.positions)


def in_two_stages(model: nn.Module) -> nn.Sequential:
    """The same layers as two modules, of about equal work."""
    if isinstance(model, _Gpt):
        return nn.Sequential(_GptStage(model, slice(0, 4)), _GptStage(model, slice(4, None)))
    layers = list(model.children())
    half = len(layers) // 2
    return nn.Sequential(nn.Sequential(*layers[:half]), nn.Sequential(*layers[half:]))
