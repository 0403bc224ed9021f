"""Trains under an ElasticTrainer: elastic_job.py FAULT FINAL_SIZE. Each rank prints how it ended.

The first rank 0 has the FAULT in step 2. Training ends two steps after it has had FINAL_SIZE ranks.
"""

import hashlib
import os
import signal
import sys
import time
from pathlib import Path

import torch

import isograd

fault, final_size = sys.argv[1], int(sys.argv[2])
torch.set_num_threads(1)


def make():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(100, 100), torch.nn.Linear(100, 1))
    return model, torch.optim.AdamW(model.parameters(), fused=True)


def loss(model, step, index):
    return model(torch.arange(100.0).add(3 * step + index).sin()).square().sum()


def loss_of(step, index):
    if step == 2 and trainer.rank == 0 and not Path("fault").exists():
        Path("fault").touch()
        if fault == "raise":
            raise ValueError("a bad sample")
        os.kill(os.getpid(), getattr(signal, fault))
    return loss(model, step, index)


def digest(model):
    return hashlib.sha256(repr([p.tolist() for p in model.parameters()]).encode()).hexdigest()


model, optimizer = make()
trainer = isograd.ElasticTrainer(model, optimizer, 3, sharding=2, exact=True)
full_steps = 0
while full_steps < 2:
    trainer.step(loss_of)
    full_steps += trainer.steps > 3 and trainer.size == final_size
    time.sleep(0.02)

plain, optimizer = make()
for step in range(trainer.steps):
    optimizer.zero_grad()
    for index in range(3):
        (loss(plain, step, index) / 3).backward()
    optimizer.step()
assert digest(plain) == digest(model)
print(f"rank {trainer.rank} of {trainer.size} has the bits of one process")
