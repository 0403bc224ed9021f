"""isograd under Hugging Face's Trainer: `isograd run -n 2 python trainer_recipe.py`."""

import tempfile

import regression
from transformers import TrainingArguments

import isograd
from isograd.huggingface import Trainer


def train() -> regression.Regression:
    # Before TrainingArguments, which would otherwise start Gloo for the Trainer's own collectives.
    world = isograd.init()
    model = regression.Regression()
    arguments = TrainingArguments(
        output_dir=tempfile.gettempdir(),
        save_strategy="no",
        use_cpu=True,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        per_device_train_batch_size=regression.micro_batch_size(world.size()),
        gradient_accumulation_steps=regression.MICRO_BATCHES,
        optim="sgd",
        learning_rate=regression.LEARNING_RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
    )
    Trainer(model, arguments, train_dataset=regression.Rows(), sharding=2).train()
    return model


if __name__ == "__main__":
    regression.report(train())
