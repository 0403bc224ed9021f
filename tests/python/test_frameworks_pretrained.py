"""The Trainer, Accelerate and Lightning take a model from isograd's from_pretrained."""

import pytest
import torch
from transformers import LlamaForCausalLM

import isograd
import test_accelerate
import test_lightning
import test_trainer
from frameworks import ADAM, alone, assert_close, every_level, launch, weights_of


def with_trainer(level, model, folder):
    test_trainer.trainer_of(level, model, folder, {"save_strategy": "no", "max_steps": 2}).train()
    return weights_of(model)


def with_accelerate(level, model, _folder):
    accelerator = test_accelerate.make(level)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    wrapper, optimizer, loader = accelerator.prepare(
        model, optimizer, test_accelerate.loader_of(range(1))
    )
    test_accelerate.train(accelerator, wrapper, [optimizer], loader)
    return weights_of(model)


def with_lightning(level, model, _folder):
    task = test_lightning.Task()
    task.model = model
    test_lightning.trainer_of(level, limit_val_batches=0).fit(task)
    return weights_of(task)


@every_level
@pytest.mark.parametrize("train", [with_trainer, with_accelerate, with_lightning])
def test_it_trains_to_the_weights_of_one_process(train, level, tmp_path):
    test_trainer.llama().save_pretrained(tmp_path / "model")

    def main(level, load):
        return train(level, load(tmp_path / "model"), tmp_path)

    expected = alone(lambda: main(None, LlamaForCausalLM.from_pretrained))
    for weights in launch(2, lambda _: main(level, isograd.huggingface.from_pretrained)):
        assert_close(weights, expected)
