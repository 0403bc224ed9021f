"""isograd under Lightning, on one host: `isograd run -n 2 python lightning_recipe.py`."""

import os

import lightning
import regression
import torch
from torch.utils.data import DataLoader, DistributedSampler

from isograd.lightning import Strategy


class Task(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = regression.Regression()

    def training_step(self, batch: regression.Batch, index: int) -> regression.Batch:
        output: regression.Batch = self.model(**batch)
        return output

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), regression.LEARNING_RATE)

    def train_dataloader(self) -> DataLoader[regression.Batch]:
        rows = regression.Rows()
        in_order = DistributedSampler[int](rows, shuffle=False)
        size = regression.micro_batch_size(self.trainer.world_size)
        return DataLoader(rows, size, sampler=in_order)


def train(task: Task) -> regression.Regression:
    trainer = lightning.Trainer(
        strategy=Strategy(sharding=2),
        accelerator="cpu",
        devices=int(os.environ.get("WORLD_SIZE", "1")),
        accumulate_grad_batches=regression.MICRO_BATCHES if task.automatic_optimization else 1,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(task)
    return task.model


if __name__ == "__main__":
    regression.report(train(Task()))
