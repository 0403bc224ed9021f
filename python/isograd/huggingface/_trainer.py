"""transformers' `Trainer`, on isograd's `Accelerator`."""

import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import nn
from transformers.trainer import SCHEDULER_NAME, TRAINING_ARGS_NAME
from transformers.trainer_pt_utils import find_batch_size

from isograd import _C, _frameworks
from isograd._checkpoint import load, save
from isograd.accelerate import Accelerator
from isograd.huggingface._save import save_pretrained

#: The training arguments that cannot work from some level on, with that level and the reason.
_REFUSED = {
    "auto_find_batch_size": (0, "the ranks would not run out of memory together"),
    "enable_jit_checkpoint": (1, "all ranks must save in the same step"),
    "save_on_each_node": (1, "all ranks save into one folder"),
    "bf16_full_eval": (3, "it would convert the sharded weights"),
    "fp16_full_eval": (3, "it would convert the sharded weights"),
}
_IGNORED_LABEL = -100


class Trainer(transformers.Trainer):
    """Takes transformers' arguments, and the `sharding` level, which is ZeRO's stage from 0 to 3.

    Construction is collective, and starts the job unless a default process group exists. Call
    `train`, `evaluate`, `predict` and `save_model` on all ranks. For another trainer, derive from
    both, as in `class Mine(isograd.huggingface.Trainer, Seq2SeqTrainer)`.
    """

    model: Any
    optimizer: Any
    gather_function: Any

    def __init__(self, *args: Any, sharding: int = 0, **kwargs: Any) -> None:
        self._level = _frameworks.checked_level(sharding)
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        for name, (level, reason) in _REFUSED.items():
            if self._level >= level and getattr(self.args, name):
                raise _C.UsageError(
                    f"With sharding={self._level}, isograd does not take {name}, because {reason}. "
                    "Leave it out."
                )
        if self.args.n_gpu > 1:
            raise _C.UsageError(
                f"This process would use {self.args.n_gpu} GPUs, but a rank has one. Start one "
                f"rank for each with `isograd run -n {self.args.n_gpu}`."
            )
        super().create_accelerator_and_postprocess()
        Accelerator._convert(self.accelerator, self._level)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        if getattr(model, "hf_device_map", None) is None:
            _frameworks.place(model, device, self._level)

    def _give_model_memory(self) -> None:
        """Collective. At levels 2 and 3, a model may still be on the meta device before `train`."""
        if _frameworks.has_meta_parameters(self.model):
            self.accelerator.prepare_model(self.model, evaluation_mode=True)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        # Seq2SeqTrainer chooses `gather`, which keeps the samples that even out the last batches.
        if self.gather_function == self.accelerator.gather:
            self.gather_function = self.accelerator.gather_for_metrics
        return super().evaluation_loop(*args, **kwargs)

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        loss, *others = super().prediction_step(model, inputs, *args, **kwargs)
        state, ranks = self.accelerator.gradient_state, self.accelerator.num_processes
        if loss is not None and ranks > 1 and state.end_of_dataloader and state.remainder > 0:
            rows = state.active_dataloader.total_batch_size // ranks
            own_rows = max(0, state.remainder - self.accelerator.process_index * rows)
            if find_batch_size(inputs) == rows:  # type: ignore[no-untyped-call]
                loss = self._loss_without_repeats(model, inputs, own_rows)
            else:
                warnings.warn(
                    "The evaluation loss counts the repeated samples that fill the last batch, "
                    "because the batch does not have a row for each sample. Evaluate on a multiple "
                    f"of {rows * ranks} samples, or without packing.",
                    stacklevel=1,
                )
        return loss, *others

    def _loss_without_repeats(self, model: nn.Module, inputs: Any, rows: int) -> Any:
        """Collective. The loss of the first `rows`, since repeated samples fill the last batch."""
        # A rank that has only repeats must still call the model.
        inputs = {
            name: value[: max(rows, 1)] if torch.is_tensor(value) and value.dim() else value
            for name, value in inputs.items()
        }
        counts_tokens = self._get_num_items_in_batch([inputs], self.args.device) is not None
        spans_ranks = counts_tokens and self.args.average_tokens_across_devices
        for name in {"labels", "shift_labels"} & inputs.keys() if spans_ranks and not rows else ():
            inputs[name] = torch.full_like(inputs[name], _IGNORED_LABEL)
        loss = super().prediction_step(model, inputs, prediction_loss_only=True)[0]
        # Such a loss is one rank's term of a mean over all ranks.
        return self.accelerator.reduce(loss, "mean") if spans_ranks else loss

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        self._give_model_memory()
        if state_dict is not None or not _frameworks.has_sharded_parameters(self.model):
            super()._save(output_dir, state_dict)
            return
        folder = str(self.args.output_dir) if output_dir is None else output_dir
        if not self._save_without_gathering(folder):
            super()._save(folder, self.accelerator.get_state_dict(self.model))
        elif self.args.should_save:
            processor = self.processing_class
            if processor is None:
                processor = getattr(self.data_collator, "tokenizer", None)
            if processor is not None:
                processor.save_pretrained(folder)
            torch.save(self.args, Path(folder, TRAINING_ARGS_NAME))

    def _save_without_gathering(self, folder: str) -> bool:
        """Collective. False if only the model's own way of saving can write its weights."""
        if not hasattr(self.model, "save_pretrained"):
            return False
        try:
            save_pretrained(self.model, folder)
        except _C.UsageError as refusal:
            # To raise it would end the run at its first checkpoint.
            warnings.warn(f"Rank 0 gathers the whole model to save it: {refusal}", stacklevel=1)
            return False
        return True

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self._level == 0:
            super()._save_optimizer_and_scheduler(output_dir)
            return
        path = Path(output_dir, _frameworks.CHECKPOINT)
        # Like transformers' own, the checkpoint of an adapter leaves out the base model.
        is_adapter = hasattr(self.model, "peft_config")
        world = dist.group.WORLD
        save(path, self.model, self.optimizer, process_group=world, exclude_frozen=is_adapter)
        if self.args.should_save:
            assert self.lr_scheduler is not None
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        # `train` calls it before the model is wrapped, when its parameters may have no memory.
        if not self.is_in_train and not self._load_shards(resume_from_checkpoint, None):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Loads the model's weights too."""
        if checkpoint is None:
            return
        # The checkpoint names the class of the optimizer inside Accelerate's wrapper.
        if self._load_shards(checkpoint, self.optimizer.optimizer):
            assert self.lr_scheduler is not None
            state = torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True)
            self.lr_scheduler.load_state_dict(state)
        else:
            super()._load_from_checkpoint(checkpoint)
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_best_model(self) -> None:
        assert self.state.best_model_checkpoint is not None
        if not self._load_shards(self.state.best_model_checkpoint, None):
            super()._load_best_model()

    def _load_shards(self, checkpoint: str, optimizer: torch.optim.Optimizer | None) -> bool:
        """Collective. False if the checkpoint has only transformers' own files."""
        self._give_model_memory()
        path = Path(checkpoint, _frameworks.CHECKPOINT)
        if not path.is_dir():
            return False
        if hasattr(self.model, "peft_config"):
            # PEFT's file may hold frozen weights that the checkpoint lacks: resized embeddings.
            super()._load_from_checkpoint(checkpoint)
        load(path, self.model, optimizer, process_group=dist.group.WORLD)
        return True
