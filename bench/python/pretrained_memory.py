"""Prints the peak bytes of a rank while it loads a pretrained model, and while it trains it.

The arguments are a key of `pretrained.LOADERS` and the model's name. A peak is the kernel's record
of the highest resident size, less the size before loading, on the rank where that is largest. A
third figure is the ideal for loading: a rank's share of the float32 weights, and two blocks.
"""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import sharders
import torch
import torch.distributed as dist
import transformers
from peak import Peak

import isograd
from pretrained import LOADERS, folder_of, loss_of

_STEPS = 3
_SMALL = {"num_hidden_layers": 2, "vocab_size": 1000}


def _model_of(folder: Path, **changes: Any) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder, **changes)
    model_class: Any = transformers.AutoModelForCausalLM
    return model_class.from_config(config)


def _load_the_code(loader: str, folder: Path, group: dist.ProcessGroup) -> None:
    """Trains a small model of the same family."""
    with tempfile.TemporaryDirectory() as own:
        # transformers writes only on rank 0.
        _model_of(folder, **_SMALL, intermediate_size=64).save_pretrained(own)
        small = [own]
        dist.broadcast_object_list(small)
        sharders.step(LOADERS[loader](Path(small[0]), group), loss_of)


def _ideal_bytes(folder: Path) -> float:
    with torch.device("meta"):
        model = _model_of(folder)
    block = sum(parameter.numel() for parameter in model.model.layers[0].parameters())
    return float(4 * (model.num_parameters() / dist.get_world_size() + 2 * block))


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    isograd.init()
    group = dist.new_group(backend="gloo")
    assert isinstance(group, dist.ProcessGroup)
    loader, folder = sys.argv[1], folder_of(sys.argv[2])
    _load_the_code(loader, folder, group)
    peak = Peak()
    sharded = LOADERS[loader](folder, group)
    loading = peak.extra_bytes()
    for _ in range(_STEPS):
        sharders.step(sharded, loss_of)
    peaks = torch.tensor([loading, peak.extra_bytes()])
    dist.all_reduce(peaks, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print(*peaks.tolist(), _ideal_bytes(folder))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
