"""Gives a model from `huggingface.from_pretrained` the values that it has left in its files."""

from collections.abc import Iterable

import torch
from torch import nn


def fill(model: nn.Module, device: torch.device, only: Iterable[torch.Tensor] | None = None) -> None:
    """Local. Reads the model's parameters that are still on the meta device, in place.

    With `only`, it reads just those. It leaves alone a model that is not from `from_pretrained`.
    """


def device_for(device_ids: object) -> torch.device:
    return torch.device("cpu")
