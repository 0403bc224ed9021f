"""isograd's Strategy, against Lightning's own in one process."""

import contextlib
import os

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader, DistributedSampler

import isograd
from frameworks import (
    ADAM,
    MAX_NORM,
    MICRO_BATCHES,
    ROWS_PER_STEP,
    LanguageModel,
    alone,
    assert_close,
    every_level,
    expect_level,
    launch,
    micro_batch_size,
    model_on,
    rows,
    warm_up,
    weights_of,
)
from isograd.lightning import Strategy

HELD_OUT = rows(7, seed=1)


class Task(lightning.LightningModule):
    """An epoch has two steps. The ranks get different numbers of rows and batches to evaluate."""

    def __init__(self, device="cpu"):
        super().__init__()
        self.model = model_on(device)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), **ADAM)
        return [optimizer], [{"scheduler": warm_up(optimizer), "interval": "step"}]

    def train_dataloader(self):
        data = rows(2 * ROWS_PER_STEP)
        sampler = DistributedSampler(data, shuffle=False) if dist.is_initialized() else None
        return DataLoader(data, micro_batch_size(), sampler=sampler)

    def training_step(self, batch):
        loss = self.model(**batch)["loss"]
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        return loss

    def val_dataloader(self):
        shares = isograd.DistributedSampler(HELD_OUT) if dist.is_initialized() else None
        return DataLoader(HELD_OUT, sampler=shares)

    def validation_step(self, batch):
        self.log("held_out", self.model(**batch)["loss"], sync_dist=True)
        last = self.model.generate(batch["input_ids"][0])[-1]
        self.log("generated", float(last), reduce_fx="sum", sync_dist=True)

    def predict_step(self, batch):
        # A loop of the user's own, whose length differs between ranks.
        return LanguageModel.generate(self.model, batch["input_ids"][0])


def trainer_of(level, **options):
    """Lightning's own strategy if `level` is None."""
    defaults = {
        "strategy": "auto" if level is None else Strategy(sharding=level),
        "accelerator": "cpu",
        "devices": int(os.environ.get("WORLD_SIZE", "1")),
        "accumulate_grad_batches": MICRO_BATCHES,
        "gradient_clip_val": MAX_NORM,
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": "callbacks" in options,
        "enable_progress_bar": False,
    }
    return lightning.Trainer(**defaults | options)


def run(level, epochs, folder, *, device="cpu", resume=None):
    task = Task(device)
    checkpoints = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    trainer = trainer_of(level, max_epochs=epochs, callbacks=[checkpoints])
    with contextlib.nullcontext() if level is None else expect_level(level, task):
        trainer.fit(task, ckpt_path=resume)
    metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
    return weights_of(task), metrics, trainer.predict(task, DataLoader(HELD_OUT))


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    return folder, *alone(lambda: run(None, 2, folder))


@every_level
def test_it_equals_one_process_through_a_resume_on_fewer_ranks(level, stock, tmp_path):
    folder, weights, metrics, predictions = stock
    launch(3, lambda _: run(level, 1, tmp_path))
    saved, expected = (torch.load(each / "epoch=0.ckpt") for each in (tmp_path, folder))
    assert_close(saved["state_dict"], expected["state_dict"])
    assert_close(saved["optimizer_states"][0]["state"], expected["optimizer_states"][0]["state"])

    options = {"device": "meta" if level > 1 else "cpu", "resume": tmp_path / "epoch=0.ckpt"}
    for rank, result in enumerate(launch(2, lambda _: run(level, 2, tmp_path, **options))):
        assert_close(result[:2], (weights, metrics))
        assert result[2] == predictions[rank::2]


def test_a_checkpoint_is_evaluated_at_level_3_without_a_fit(stock):
    folder, _, metrics, _ = stock

    def main(_rank):
        task = Task("meta")
        (result,) = trainer_of(3).validate(task, ckpt_path=folder / "epoch=1.ckpt", verbose=False)
        assert all(map(isograd._C.is_sharded_param, task.parameters()))
        return result

    for result in launch(3, main):
        assert_close(result, {name: metrics[name] for name in ("held_out", "generated")})


def test_gradients_outlast_a_validation_in_the_middle_of_a_step():
    def main(level):
        task = Task()
        trainer = trainer_of(level, val_check_interval=3)
        trainer.fit(task)
        if level is not None:
            with trainer.model.gathered():
                assert task.model.head.weight.norm() > 0
        return weights_of(task)

    assert_close(launch(2, lambda _: main(3))[0], alone(lambda: main(None)))


class GeneratingEverywhere(Task):
    def training_step(self, batch):
        self.model.generate(batch["input_ids"][0])
        return super().training_step(batch)

    def val_dataloader(self):
        return [super().val_dataloader(), super().val_dataloader()]

    def validation_step(self, batch, index, dataloader_idx):
        super().validation_step(batch)

    def on_validation_epoch_end(self):
        self.model.generate(torch.tensor([self.global_rank]))


def test_ranks_generate_in_training_in_hooks_and_for_several_uneven_loaders():
    def main(level):
        task, trainer = GeneratingEverywhere(), trainer_of(level)
        trainer.fit(task)
        return weights_of(task), dict(trainer.callback_metrics)

    assert_close(launch(3, lambda _: main(3))[1], alone(lambda: main(None)))


def test_a_fit_can_follow_one_whose_validation_raised():
    def main(_rank):
        task, failing, working = Task(), trainer_of(3), trainer_of(3, limit_val_batches=0)
        task.validation_step = lambda batch: task.model(**batch)["missing"]
        with pytest.raises(KeyError, match="missing"):
            failing.fit(task)
        working.fit(task)
        assert working.global_step > 0

    launch(2, main)


@pytest.mark.parametrize(
    ("level", "precision"), [(1, "16-mixed"), (3, "16-mixed"), (2, "bf16-mixed"), (3, "bf16-true")]
)
def test_a_low_precision_is_close_to_that_of_one_process(level, precision):
    def main(level):
        options = {"precision": precision}
        if precision == "16-mixed":
            # The first step overflows.
            scaler = torch.amp.GradScaler("cpu", 2.0**40, backoff_factor=2.0**-30)
            options = {"plugins": [MixedPrecision(precision, "cpu", scaler)]}
        task = Task()
        trainer_of(level, max_epochs=2, num_sanity_val_steps=0, **options).fit(task)
        assert task.model.dtype_seen == (torch.half if precision == "16-mixed" else torch.bfloat16)
        assert precision != "16-mixed" or scaler.get_scale() == 2**10
        return task.model.state_dict()["blocks.0.linear.weight"].float()

    actual, expected = launch(2, lambda _: main(level))[0], alone(lambda: main(None))
    change = expected - LanguageModel().blocks[0].linear.weight
    assert (actual - expected).norm() < 0.05 * change.norm()


class TwoOptimizers(Task):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def configure_optimizers(self):
        return [torch.optim.AdamW(block.parameters(), **ADAM) for block in self.model.blocks]

    def training_step(self, batch):
        for optimizer in self.optimizers():
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(self.model(**batch)["loss"])
                self.clip_gradients(optimizer, 0.01)
                optimizer.step()


@pytest.mark.parametrize("level", [1, 3])
def test_manual_optimization_takes_turns_with_two_optimizers(level):
    def main(level):
        task = TwoOptimizers()
        trainer_of(level, accumulate_grad_batches=1, gradient_clip_val=None).fit(task)
        return weights_of(task)

    assert_close(launch(2, lambda _: main(level))[0], alone(lambda: main(None)))


def test_lightning_starts_the_ranks_itself(stock):
    def main():
        task = Task()
        # Only `micro_batch_size` reads it.
        os.environ["WORLD_SIZE"] = "2"
        strategy = Strategy(sharding=3, start_method="fork")
        trainer_of(3, strategy=strategy, max_epochs=2).fit(task)
        return weights_of(task)

    assert_close(alone(main), stock[1])


def test_what_cannot_work_is_refused_by_name():
    def refused(match):
        return pytest.raises(isograd.UsageError, match=match)

    def main(_rank):
        with refused("sharding must be"):
            Strategy(sharding=-1)
        with refused("model_averaging_period"):
            Strategy(model_averaging_period=2)
        with refused("ddp_comm_hook"):
            Strategy(sharding=2, ddp_comm_hook=print)
        with refused("process_group"):
            Strategy(sharding=3, find_unused_parameters=True, process_group=None)
        with refused("The job has 2 ranks, but the Trainer's devices and num_nodes make 1"):
            trainer_of(0, devices=1).fit(Task())
        # Lightning has deleted it.
        os.environ["WORLD_SIZE"] = "2"
        with refused('gradient_clip_algorithm="value"'):
            trainer_of(2, gradient_clip_algorithm="value").fit(Task())
        assert dist.get_backend() == "isograd"
        trainer_of(1, devices=2, gradient_clip_algorithm="value").fit(Task())

    launch(2, main)
