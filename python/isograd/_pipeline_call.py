"""One call of a pipeline, as its executor in C++ takes it."""

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from isograd import _C
from isograd._losses import value_and_count
from isograd._packing import Tensors, Tree, pack, unpack
from isograd._unwritten import is_unwritten, refusal

if TYPE_CHECKING:
    from isograd._pipeline import Pipeline

_IGNORED_LABEL = -100


class CallAdapter:
    """Converts between the executor's flat lists of tensors and the model's nested values."""

    def __init__(
        self, pipeline: "Pipeline", inputs: Any, targets: Any, *, grad_enabled: bool
    ) -> None:
        self._pipeline = pipeline
        traced = pipeline._traced
        self._mode = 0 if traced is None else traced.current_mode(grad_enabled=grad_enabled)
        self._inputs, self._targets = Tree(inputs), Tree(targets)
        self._labels = inputs.get("labels") if isinstance(inputs, Mapping) else None
        # The model's output, between the last virtual stage and the loss that follows it.
        self._result: Any = None
        #: The latest output of `compute_outputs`.
        self.output: Tree | None = None

    @property
    def arguments(self) -> tuple["_C._Batch", "_C._Batch", "_C._Compute", "_C._Loss"]:
        inputs, targets = ((each.tensors, each.whole) for each in (self._inputs, self._targets))
        return inputs, targets, self._compute, self._loss

    def _compute(self, virtual_stage: int, tensors: Tensors) -> Tensors:
        pipeline = self._pipeline
        value = self._inputs.filled(tensors) if virtual_stage == 0 else unpack(tensors)
        if pipeline._unwritten:
            pipeline._unwritten = [
                each for each in pipeline._unwritten if is_unwritten(each.tensor)
            ]
        if pipeline._unwritten:
            raise refusal(
                pipeline._unwritten, "Load a checkpoint first, or write it in `initialize`."
            )
        if pipeline._replayed is not None:
            value = pipeline._replayed(virtual_stage, value)
        elif pipeline._traced is None:
            value = pipeline._virtual_stages[str(virtual_stage)](value)
        else:
            value = pipeline._traced(self._mode, virtual_stage, value)
        if virtual_stage < pipeline._last_virtual_stage:
            return pack(value)
        self._result = value
        return []

    def compute_outputs(self, virtual_stage: int, tensors: Tensors) -> Tensors:
        """For a call with no loss, in which the executor joins the micro-batches' outputs."""
        message = self._compute(virtual_stage, tensors)
        if virtual_stage < self._pipeline._last_virtual_stage:
            return message
        self.output = Tree(self._result)
        return self.output.tensors

    def _loss(self, outputs: Tensors, targets: Tensors) -> tuple[torch.Tensor, int | None]:
        result, self._result = self._result, None
        loss, count = value_and_count(
            self._pipeline._loss_fn(result, self._targets.filled(targets))
        )
        if count is None and loss is getattr(result, "loss", None):
            self._warn_of_ignored_labels()
        return loss, count

    def _warn_of_ignored_labels(self) -> None:
        labels, self._labels = self._labels, None
        if isinstance(labels, torch.Tensor) and (labels == _IGNORED_LABEL).any():
            warnings.warn(
                "The model's loss is a mean over the labels that are not -100, but micro-batches "
                "are weighted by their rows. For the loss of one process, return from loss_fn the "
                "model's loss and the number of labels that it covers.",
                stacklevel=1,
            )
