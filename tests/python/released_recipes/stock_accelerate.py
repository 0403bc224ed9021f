"""isograd's wrapper under Accelerate's own Accelerator."""

import regression
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

import isograd


def train() -> regression.Regression:
    # Accelerate refuses the backend's name, but uses a group that exists.
    world = isograd.init()
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=regression.MICRO_BATCHES)

    module = regression.Regression()
    # evaluation_mode only keeps Accelerate from adding torch's wrapper.
    model = isograd.DistributedDataParallel(accelerator.prepare_model(module, evaluation_mode=True))
    optimizer, loader = accelerator.prepare(
        torch.optim.SGD(model.parameters(), regression.LEARNING_RATE),
        DataLoader(regression.Rows(), regression.micro_batch_size(world.size())),
    )

    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
    return module
