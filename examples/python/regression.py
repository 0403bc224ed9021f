"""The small task that the recipes train on. Nothing in it is specific to isograd."""

import torch
from torch import nn
from torch.utils.data import Dataset

Batch = dict[str, torch.Tensor]

ROWS_PER_STEP = 48
MICRO_BATCHES = 2
LEARNING_RATE = 0.1


class Regression(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))

    def forward(self, inputs: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": nn.functional.mse_loss(self.layers(inputs), labels)}


class Rows(Dataset[Batch]):
    def __init__(self) -> None:
        self.inputs = torch.randn(10 * ROWS_PER_STEP, 8, generator=torch.Generator().manual_seed(1))
        self.labels = self.inputs.sum(1, keepdim=True).tanh()

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: int) -> Batch:
        return {"inputs": self.inputs[index], "labels": self.labels[index]}


def micro_batch_size(ranks: int) -> int:
    """The rows of one forward pass, such that a step sees the same rows on any number of ranks."""
    size, rest = divmod(ROWS_PER_STEP, MICRO_BATCHES * ranks)
    if rest:
        raise ValueError(f"The number of ranks must divide {ROWS_PER_STEP // MICRO_BATCHES}.")
    return size


def report(model: Regression) -> None:
    rows = Rows()
    print(f"loss on all rows: {model(rows.inputs, rows.labels)['loss']:.6f}")
