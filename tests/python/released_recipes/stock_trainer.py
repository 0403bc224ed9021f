"""isograd's wrapper under transformers' own Trainer."""

import tempfile

import regression
from transformers import Trainer, TrainingArguments

import isograd


def train() -> regression.Regression:
    # Before TrainingArguments, which would otherwise start Gloo.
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
    trainer = Trainer(model, arguments, train_dataset=regression.Rows())

    # The Trainer adds no wrapper where it finds one, and then leaves mixed precision to us.
    prepared = trainer.accelerator.prepare_model(model, evaluation_mode=True)
    trainer.model_wrapped = isograd.DistributedDataParallel(prepared)
    trainer.train()
    return model
