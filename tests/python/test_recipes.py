"""The recipes for Lightning, Accelerate and the Trainer, against a plain loop in one process."""

import contextlib

import accelerate_recipe
import lightning_recipe
import pytest
import regression
import torch
import torch.distributed as dist
import trainer_recipe
from torch.utils.data import DataLoader

import isograd
from ranks import run_ranks
from released_recipes import stock_accelerate, stock_lightning, stock_trainer


class ManualTask(lightning_recipe.Task):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        is_last = (index + 1) % regression.MICRO_BATCHES == 0
        optimizer = self.optimizers()
        with optimizer.toggle_model(sync_grad=is_last):
            loss = self.model(**batch)["loss"]
            self.manual_backward(loss / regression.MICRO_BATCHES)
        if is_last:
            optimizer.step()
            optimizer.zero_grad()
        # Lightning turns synchronisation off while the wrapper looks at this output.
        return loss


RELEASED = {
    "accelerate": stock_accelerate.train,
    "trainer": stock_trainer.train,
    "lightning": lambda: stock_lightning.train(stock_lightning.Task()),
    "lightning-manual": lambda: stock_lightning.train(ManualTask()),
}
EXAMPLES = {
    "accelerate": accelerate_recipe.train,
    "trainer": trainer_recipe.train,
    "lightning": lambda: lightning_recipe.train(lightning_recipe.Task()),
    "lightning-manual": lambda: lightning_recipe.train(ManualTask()),
}
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


def train_alone():
    """The final weights, and the number of steps."""
    model = regression.Regression()
    optimizer = torch.optim.SGD(model.parameters(), regression.LEARNING_RATE)
    batches = DataLoader(regression.Rows(), regression.ROWS_PER_STEP)
    for batch in batches:
        optimizer.zero_grad()
        model(**batch)["loss"].backward()
        optimizer.step()
    return model.state_dict(), len(batches)


@contextlib.contextmanager
def observed_passes():
    """For each pass through the model: the wrappers seen so far, and whether they synchronise."""
    wrappers, passes = set(), []

    def observe(module, _inputs):
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            wrappers.add(module)
        elif isinstance(module, regression.Regression):
            passes.append(
                [
                    (type(w), dist.get_backend(w.process_group), w.require_backward_grad_sync)
                    for w in wrappers
                ]
            )

    with torch.nn.modules.module.register_module_forward_pre_hook(observe):
        yield passes


@pytest.mark.parametrize("recipe", RELEASED)
def test_a_released_recipe_trains_through_isograd_to_the_weights_of_one_process(recipe):
    def rank_main(_rank):
        with observed_passes() as passes:
            return RELEASED[recipe]().state_dict(), passes

    results = run_ranks(2, rank_main, backend=None, environment=ENVIRONMENT)

    expected, steps = train_alone()
    one_step = [
        [(isograd.DistributedDataParallel, "isograd", index == regression.MICRO_BATCHES - 1)]
        for index in range(regression.MICRO_BATCHES)
    ]
    for weights, passes in results:
        assert passes == one_step * steps
        torch.testing.assert_close(weights, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_trains_to_the_weights_of_one_process(example):
    def rank_main(_rank):
        return {name: value.clone() for name, value in EXAMPLES[example]().state_dict().items()}

    for weights in run_ranks(2, rank_main, backend=None, environment=ENVIRONMENT):
        torch.testing.assert_close(weights, train_alone()[0], rtol=0, atol=1e-6)
