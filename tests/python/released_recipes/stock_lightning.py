"""isograd's wrapper under Lightning's DDPStrategy."""

import lightning
import regression
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader, DistributedSampler

import isograd


class IsogradStrategy(DDPStrategy):
    def _setup_model(self, model: torch.nn.Module) -> isograd.DistributedDataParallel:
        devices = self.determine_ddp_device_ids()
        return isograd.DistributedDataParallel(model, devices, **self._ddp_kwargs)

    # Under manual optimization these two drive torch's reducer. isograd's needs no such help.
    def pre_backward(self, closure_loss: torch.Tensor) -> None:
        pass

    def post_backward(self, closure_loss: torch.Tensor) -> None:
        pass


class Task(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = regression.Regression()

    def training_step(self, batch: regression.Batch, index: int) -> regression.Batch:
        output: regression.Batch = self.model(**batch)
        return output

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), regression.LEARNING_RATE)


def train(task: Task) -> regression.Regression:
    # Lightning uses a group that exists.
    world = isograd.init()
    trainer = lightning.Trainer(
        strategy=IsogradStrategy(),
        accelerator="cpu",
        devices=world.size(),
        accumulate_grad_batches=regression.MICRO_BATCHES if task.automatic_optimization else 1,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
    )
    rows = regression.Rows()
    in_order = DistributedSampler[int](rows, shuffle=False)
    trainer.fit(task, DataLoader(rows, regression.micro_batch_size(world.size()), sampler=in_order))
    return task.model
