"""Trains with a checkpoint after each step, and resumes from it.

It takes the folder for its files, and the rank that is killed, once, in the middle of step 3.
"""

import os
import signal
import sys
from pathlib import Path

import torch
from torch import nn

import isograd

STEPS = 6

folder, victim = Path(sys.argv[1]), int(sys.argv[2])
rank = isograd.init().rank()


def train(name, victim=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 1000), nn.Tanh(), nn.Linear(1000, 1)).double()
    optimizer = isograd.ShardedOptimizer(
        model.parameters(), torch.optim.SGD, lr=0.002, momentum=0.9
    )
    wrapped = isograd.ShardedDataParallel(model, optimizer)
    path, killed = folder / name, folder / "killed"
    start = isograd.load(path, wrapped, optimizer)["step"] if path.exists() else 0
    for step in range(start, STEPS):
        inputs = torch.randn(4, 8, generator=torch.Generator().manual_seed(10 * step + rank))
        optimizer.zero_grad()
        loss = (wrapped(inputs.double()) - inputs.sum(1, keepdim=True)).square().mean()
        if (step, rank) == (3, victim) and not killed.exists():
            killed.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        loss.backward()
        optimizer.step()
        isograd.save(path, wrapped, optimizer, extra={"step": step + 1})
    torch.save({"start": start, "weights": model.state_dict()}, folder / f"{name}-{rank}.pt")


train("interrupted", victim)
train("uninterrupted")
