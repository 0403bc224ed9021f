"""Starts and destroys the default group several times, at first without importing isograd."""

import importlib

import torch
import torch.distributed as dist


def use_and_destroy():
    tensor = torch.tensor([dist.get_rank() + 1])
    dist.all_reduce(tensor, group=dist.new_group())
    print(f"summed {tensor.item()}\n", end="", flush=True)
    dist.destroy_process_group()


if not hasattr(dist.Backend, "_ensure_backend_registered"):
    importlib.import_module("isograd")  # This torch has no entry point for backends.

for _ in range(2):
    dist.init_process_group("isograd")
    use_and_destroy()
for _ in range(2):
    importlib.import_module("isograd").init()
    use_and_destroy()
