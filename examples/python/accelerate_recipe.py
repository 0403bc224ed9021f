"""isograd under Accelerate: `isograd run -n 2 python accelerate_recipe.py`."""

import regression
import torch
from torch.utils.data import DataLoader

from isograd.accelerate import Accelerator


def train() -> regression.Regression:
    accelerator = Accelerator(
        sharding=2, cpu=True, gradient_accumulation_steps=regression.MICRO_BATCHES
    )
    module = regression.Regression()
    model, optimizer, loader = accelerator.prepare(
        module,
        torch.optim.SGD(module.parameters(), regression.LEARNING_RATE),
        DataLoader(regression.Rows(), regression.micro_batch_size(accelerator.num_processes)),
    )

    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
    return module


if __name__ == "__main__":
    regression.report(train())
