"""Keeps a program from using its optimizer in ways that an `ElasticTrainer` would not notice."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from isograd import _C


class ManagedOptimizer:
    """The trainer's handle to the user's optimizer, whose settings stay the user's."""

    def __init__(self, optimizer: Optimizer) -> None:
        if isinstance(optimizer.state, _StateView):
            raise _C.UsageError(
                "This optimizer's state is kept by another ElasticTrainer. Save that one, and make "
                "a new optimizer to load into."
            )
        kind = type(optimizer)
        has_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        self.is_standard = kind is getattr(torch.optim, kind.__name__, None) and not has_hooks
        self._optimizer = optimizer
        self._view: _StateView | None = None

    def take_over(self, engine: _C.ElasticEngine) -> None:
        self._view = _StateView(self._optimizer, engine)
        self._optimizer.state = self._view  # type: ignore[assignment]
        self._optimizer.register_step_pre_hook(_refuse_outside_trainer)
        self._optimizer.register_load_state_dict_pre_hook(_refuse_outside_trainer)

    def with_real_state(self, use: Callable[[], object]) -> None:
        view = self._view
        if view is None:
            use()
            return
        self._optimizer.state = view.real
        try:
            use()
        finally:
            view.real, self._optimizer.state = self._optimizer.state, view  # type: ignore[assignment]

    def note_step(self) -> None:
        """A scheduler warns unless it has seen this."""
        vars(self._optimizer)["_opt_called"] = True


class _StateView(Mapping[torch.Tensor, dict[str, Any]]):
    """Stands in `optimizer.state` between the trainer's calls. It shows all of it, or raises."""

    def __init__(self, optimizer: Optimizer, engine: _C.ElasticEngine) -> None:
        self.real: defaultdict[torch.Tensor, Any] = optimizer.state
        self._optimizer = weakref.proxy(optimizer)
        self._engine = weakref.ref(engine)

    def _whole(self) -> dict[torch.Tensor, dict[str, Any]]:
        engine, optimizer = self._engine(), self._optimizer
        states = None if engine is None else engine.whole_states()
        if states is None:
            raise _C.UsageError(
                "This rank does not have all of the optimizer's state, which an ElasticTrainer "
                "keeps. Use isograd.save(path, trainer)."
            )
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        return {each: state for each, state in zip(parameters, states, strict=True) if state}

    def __getitem__(self, parameter: torch.Tensor) -> dict[str, Any]:
        return self._whole()[parameter]

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter(self._whole())

    def __len__(self) -> int:
        return len(self._whole())

    def items(self) -> Any:
        return self._whole().items()


def _refuse_outside_trainer(optimizer: Optimizer, *arguments: object) -> None:
    if isinstance(optimizer.state, _StateView):
        raise _C.UsageError(
            "An ElasticTrainer steps this optimizer and keeps its state. Use trainer.step, and "
            "isograd.load(path, trainer)."
        )
