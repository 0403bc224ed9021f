"""Training that goes on when ranks die or join."""

import contextlib
import operator
import os
import random
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any, NoReturn, Protocol

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from isograd import _C, _checkpoint, _long_runs, _pretrained, _units
from isograd._batch_norm import SyncBatchNorm
from isograd._dtensors import is_dtensor
from isograd._init import choose_cuda_backend, make_default_group
from isograd._losses import Loss, value_and_count
from isograd._managed_optimizer import ManagedOptimizer
from isograd._pipeline import Pipeline
from isograd._sharded_data_parallel import paths_of

#: What the trainer cannot take anywhere in a model, and what to do instead.
_REFUSED = {
    Pipeline: "Give it the whole model, with sharding=3 if it is large",
    nn.parallel.DistributedDataParallel: "Give it the plain model",
    nn.SyncBatchNorm | SyncBatchNorm: "Its statistics would depend on the ranks. Use BatchNorm",
}


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


class ElasticTrainer(_checkpoint.StateKeeper):
    """Trains a plain model on ranks that may die, freeze or join at any moment.

    The result is that of one uninterrupted process. The constructor starts the job in place of
    `init`, or joins one that is running, and torch.distributed's default group always has the
    current ranks. A process has one trainer at a time.

    `save` and `load` take the trainer as a model, and cover the optimizer, `steps` and `state`.

    Args:
        microbatches: How many a step has, over all ranks.
        sharding: ZeRO's stage, from 0 to 3.
        state: Whatever else a joiner and a checkpoint need, such as a scheduler, by name.
        seed: Keys the random generators, together with the step and the micro-batch.
        checkpoints: A new job starts from its newest checkpoint, and one that has lost too much
            goes back to that.
        address, rank, world_size, timeout, exact: As for `init`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        microbatches: int,
        *,
        sharding: int = 0,
        state: Mapping[str, Stateful] | None = None,
        seed: int = 0,
        checkpoints: _checkpoint.CheckpointManager | None = None,
        address: str = "",
        rank: int | None = None,
        world_size: int | None = None,
        timeout: timedelta | None = None,
        exact: bool = False,
    ) -> None:
        _check_arguments(model, optimizer, state, checkpoints)
        if dist.is_initialized() and dist.group.WORLD not in _long_runs.trainers:
            raise _C.UsageError(
                "ElasticTrainer starts the job itself, or joins a running one, but there is a "
                "default process group already. Remove the call of init."
            )
        sharding = _whole_number("sharding", sharding, 0, 3)
        _pretrained.fill(model, torch.device("cpu"))
        units = paths_of("auto", model) if sharding == 3 else {}
        self._model = model
        program = _Program(self, optimizer, dict(state or {}))
        self._engine = _C.ElasticEngine(
            program,
            {unit: paths for unit, paths in units.items() if unit is not model},
            _whole_number("microbatches", microbatches, 1, 2**20),
            sharding,
            _whole_number("seed", seed, -(2**63), 2**64 - 1) % 2**64,
            None if checkpoints is None else checkpoints._steps,
            address,
            rank,
            world_size,
            timeout,
            exact,
        )
        self._optimizer = program.managed
        self._engine.start()
        self._optimizer.take_over(self._engine)
        if sharding == 3:
            for unit in dict.fromkeys([*units, model]):
                _units.attach(unit, None)
            # The weights are in the trainer now.
            vars(model)["_isograd_trainer"] = self

    @property
    def steps(self) -> int:
        """How many steps are done. It goes back if the job has had to load a checkpoint."""
        return self._engine.steps

    @property
    def rank(self) -> int:
        """This and `size` may change in any step, save or load."""
        return self._engine.rank

    @property
    def size(self) -> int:
        return self._engine.size

    def step(
        self, loss_of: Callable[[int, int], Loss], *, max_norm: float | None = None
    ) -> torch.Tensor:
        """Collective. Makes one update from all micro-batches, and returns their mean loss.

        `loss_of(step, index)` gives a micro-batch's loss, alone or with the number of items that it
        is the mean of. It may depend on its arguments and on the model alone. If it raises, the
        other ranks get a `StepAbortedError`, and nothing has changed.
        """

        def seeded_loss(step: int, index: int, seed: int) -> tuple[torch.Tensor, int | None]:
            random.seed(seed)
            if numpy := sys.modules.get("numpy"):
                numpy.random.seed(seed % 2**32)
            return value_and_count(loss_of(step, index))

        with _random_state_kept():
            loss = self._engine.step(seeded_loss, None if max_norm is None else float(max_norm))
        self._optimizer.note_step()
        return torch.tensor(loss)

    def _parts(self) -> tuple[nn.Module, _C.StateKeeper]:
        return self._model, self._engine

    def __getstate__(self) -> NoReturn:
        raise _C.UsageError("An ElasticTrainer cannot be copied or pickled. Use isograd.save.")


class _Program:
    """What the engine calls.

    It refers to the trainer and the model weakly, since no collector sees a cycle through C++.
    """

    def __init__(
        self, trainer: ElasticTrainer, optimizer: Optimizer, objects: dict[str, Stateful]
    ) -> None:
        self._reference = weakref.ref(trainer)
        self._objects = objects
        self.model = weakref.ref(trainer._model)
        self.optimizer = optimizer
        self.managed = ManagedOptimizer(optimizer)
        self.is_standard = self.managed.is_standard

    @property
    def _trainer(self) -> ElasticTrainer:
        trainer = self._reference()
        assert trainer is not None
        return trainer

    def step_optimizer(self) -> None:
        self.managed.with_real_state(self.optimizer.step)

    def _modules_with_extra_state(self) -> dict[str, nn.Module]:
        return {
            f"the extra state of module '{name}'": module
            for name, module in self._trainer._model.named_modules()
            if _checkpoint.takes_extra_state(module)
        }

    def state(self) -> dict[str, Any]:
        modules = self._modules_with_extra_state()
        return {name: each.state_dict() for name, each in self._objects.items()} | {
            name: module.get_extra_state() for name, module in modules.items()
        }

    def set_state(self, state: dict[str, Any]) -> None:
        for name, each in self._objects.items():
            each.load_state_dict(state[name])
        for name, module in self._modules_with_extra_state().items():
            module.set_extra_state(state[name])

    def modes(self) -> list[bool]:
        return [bool(module.training) for module in self._trainer._model.modules()]

    def set_modes(self, modes: list[bool]) -> None:
        for module, mode in zip(self._trainer._model.modules(), modes, strict=True):
            if module.training != mode:
                module.train(mode)

    def load(self, path: bytes) -> None:
        _checkpoint.load(os.fsdecode(path), self._trainer)

    def on_generation(self, world: _C.Communicator) -> None:
        """Collective. Replaces the default group."""
        gpus = (each.device for each in self._trainer._model.parameters() if each.is_cuda)
        gpu = next(gpus, None)
        uuid = "" if gpu is None else str(torch.cuda.get_device_properties(gpu).uuid)
        for_cuda, store = choose_cuda_backend(world, uuid), world.make_store()
        if dist.is_initialized():
            dist.destroy_process_group()
        # torch would wrap the hook once more, with another rank's label each time.
        hook = sys.excepthook
        _long_runs.trainers[make_default_group(world, store, for_cuda)] = weakref.ref(
            self._trainer._engine
        )
        sys.excepthook = hook


@contextlib.contextmanager
def _random_state_kept() -> Iterator[None]:
    numpy = sys.modules.get("numpy")
    pythons, numpys = random.getstate(), numpy and numpy.random.get_state()
    try:
        yield
    finally:
        random.setstate(pythons)
        if numpy:
            numpy.random.set_state(numpys)


def _whole_number(name: str, value: int, least: int, most: int) -> int:
    is_whole = hasattr(value, "__index__") and not isinstance(value, bool)
    if not is_whole or not least <= operator.index(value) <= most:
        raise _C.UsageError(
            f"ElasticTrainer needs an int from {least} to {most} as {name}, not {value!r}."
        )
    return operator.index(value)


def _check_arguments(model: object, optimizer: object, state: object, checkpoints: object) -> None:
    expected: list[tuple[str, object, Any, str]] = [
        ("model", model, nn.Module, "a Module"),
        ("optimizer", optimizer, Optimizer, "a torch.optim.Optimizer"),
        ("state", state, Mapping | None, "a dict"),
        ("checkpoints", checkpoints, _checkpoint.CheckpointManager | None, "a CheckpointManager"),
    ]
    for name, value, kind, wanted in expected:
        if not isinstance(value, kind):
            raise _C.UsageError(
                f"ElasticTrainer needs {wanted} as {name}, not a {type(value).__name__}."
            )
    assert isinstance(model, nn.Module)
    for key, each in state.items() if isinstance(state, Mapping) else ():
        if each is model or each is optimizer:
            raise _C.UsageError(f"ElasticTrainer keeps state[{key!r}] anyway. Leave it out.")
        if not (
            isinstance(key, str)
            and hasattr(each, "state_dict")
            and hasattr(each, "load_state_dict")
        ):
            raise _C.UsageError(
                "ElasticTrainer's state maps names to objects with state_dict and load_state_dict, "
                f"but has {key!r} for a {type(each).__name__}."
            )
    for module in model.modules():
        for kind, remedy in _REFUSED.items():
            if isinstance(module, kind):
                raise _C.UsageError(
                    f"ElasticTrainer does not take a {type(module).__name__}. {remedy}."
                )
    for name, parameter in model.named_parameters():
        if is_dtensor(parameter) or nn.parameter.is_lazy(parameter):
            raise _C.UsageError(
                f"ElasticTrainer needs plain parameters, but {name} is a "
                f"{type(parameter).__name__}. Give it the whole model, and run a lazy one once."
            )
