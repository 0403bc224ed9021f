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


RECIPES = {
    "accelerate": accelerate_recipe.train,
    "trainer": trainer_recipe.train,
    "lightning": lambda: lightning_recipe.train(lightning_recipe.Task()),
    "lightning-manual": lambda: lightning_recipe.train(ManualTask()),
}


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


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_trains_through_isograd_to_the_weights_of_one_process(recipe):
    def rank_main(_rank):
        with observed_passes() as passes:
            return RECIPES[recipe]().state_dict(), passes

    environment = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    results = run_ranks(2, rank_main, backend=None, environment=environment)

    expected, steps = train_alone()
    one_step = [
        [(isograd.DistributedDataParallel, "isograd", index == regression.MICRO_BATCHES - 1)]
        for index in range(regression.MICRO_BATCHES)
    ]
    for weights, passes in results:
        assert passes == one_step * steps
        torch.testing.assert_close(weights, expected, rtol=0, atol=1e-6)
