"""A run that saves in the background, stops when it is asked to, and resumes on any ranks.

isograd run -n 4 python resumable.py checkpoints
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import isograd

BATCH = 12
SAVE_EVERY = 50


def make_dataset() -> TensorDataset:
    """Its last batch has a sample for every rank, so the loop needs no `join`."""
    x = torch.randn(1004, 16, generator=torch.Generator().manual_seed(0))
    return TensorDataset(x, x.sin().sum(1, keepdim=True))


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1))


def train(folder: str, epochs: int) -> None:
    world = isograd.init()
    if BATCH % world.size() != 0 or world.size() == BATCH:
        raise SystemExit(f"A batch of {BATCH} needs 1, 2, 3, 4 or 6 ranks.")
    isograd.should_stop()  # Installs the handlers, which the loader's workers inherit.
    dataset, module, batch_size = make_dataset(), make_model(), BATCH // world.size()
    optimizer = isograd.ShardedOptimizer(module.parameters(), torch.optim.AdamW, lr=1e-3)
    model = isograd.ShardedDataParallel(module, optimizer, "auto")
    sampler = isograd.DistributedSampler(dataset)
    loader = DataLoader(dataset, batch_size, sampler=sampler, num_workers=1)

    def say(line: str) -> None:
        if world.rank() == 0:
            print(line, flush=True)

    manager, step = isograd.CheckpointManager(folder), 0
    if path := manager.latest(world):
        saved = isograd.load(path, model, optimizer)
        step = saved["step"]
        sampler.load_state_dict(saved["sampler"])
        say(f"Resuming after step {step}.")

    for epoch in range(sampler.epoch, epochs):
        sampler.set_epoch(epoch)
        last_step = step + len(loader) if epoch == epochs - 1 else None
        for batches, (x, y) in enumerate(loader, 1):
            optimizer.zero_grad()
            model.count_samples(len(x))
            (model(x) - y).square().sum().backward()
            optimizer.step()
            step += 1

            stop = isograd.should_stop()
            if stop or step % SAVE_EVERY == 0 or step == last_step:
                extra = {"step": step, "sampler": sampler.state_dict(batches * batch_size)}
                manager.save(step, model, optimizer, extra)
                say(f"Step {step}: {isograd.step_metrics()}")
            if stop:
                manager.wait()
                say(f"Stopped after step {step}.")
                return
    manager.wait()
    say("Finished.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="where the checkpoints are kept")
    parser.add_argument("--epochs", type=int, default=100)
    arguments = parser.parse_args()
    train(arguments.folder, arguments.epochs)
    dist.destroy_process_group()
