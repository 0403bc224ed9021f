"""Checkpoints that load at any number of ranks and any level of sharding."""

import abc
import operator
import os
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import torch
from torch import nn

from isograd import _C
from isograd._data_parallel import DistributedDataParallel
from isograd._dtensors import PlainViews
from isograd._groups import GroupLike, comm_of
from isograd._pipeline import Pipeline
from isograd._resized_buffers import ResizedBuffers

_EXTRA_STATE = "_extra_state"


class StateKeeper(abc.ABC):
    """Has a model with its optimizer and its ranks, as an `ElasticTrainer` does."""

    @abc.abstractmethod
    def _parts(self) -> tuple[nn.Module, _C.StateKeeper]:
        """The model, and the C++ side."""


Model: TypeAlias = nn.Module | StateKeeper
_Plain = TypeVar("_Plain", bound=nn.Module | None)


def save(
    path: str | os.PathLike[str],
    model: Model | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    extra: object = None,
    *,
    rank_state: object = None,
    process_group: GroupLike | None = None,
    exclude_frozen: bool = False,
) -> None:
    """Makes the folder `path` a checkpoint, or replaces the one that it is, atomically and durably.

    Collective over `process_group`, by default all ranks that hold a part or a copy of the model
    under one of isograd's classes. With none of those it is local. If any rank
    fails, all get an error that is not fatal, and the last checkpoint stays. After a fatal
    error it is local too, and saves what this rank has in full.

    `extra` is saved from rank 0, and `rank_state` from every rank. Each may be None, a bool, int,
    float, string, tensor or NumPy array, or a list, tuple or dict of those, with strings or ints as
    keys.

    `exclude_frozen` leaves out the parameters that need no gradient, which `load` then leaves as
    they are.
    """
    contents = _contents(model, optimizer, extra, rank_state, process_group, exclude_frozen)
    contents.save(os.fspath(path))


class SaveHandle:
    """A save that runs in the background. Dropping the handle does not stop it."""

    def __init__(self, _save: _C.BackgroundSave) -> None:
        self._save = _save

    def wait(self) -> None:
        """Local. Blocks until the checkpoint is durable, or raises the error that all ranks get."""
        self._save.wait()

    def done(self) -> bool:
        """Local. Whether `wait` would not block. Ranks may see this change at different moments."""
        return self._save.done()


def save_async(
    path: str | os.PathLike[str],
    model: Model | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    extra: object = None,
    *,
    rank_state: object = None,
    process_group: GroupLike | None = None,
    exclude_frozen: bool = False,
) -> SaveHandle:
    """As `save`, but returns once this rank has copied its share, and writes on another thread.

    The next save or load and the process's exit wait for it. If it fails and no `wait` has raised
    the error, the next save does.
    """
    contents = _contents(model, optimizer, extra, rank_state, process_group, exclude_frozen)
    return SaveHandle(contents.save_async(os.fspath(path), None))


class CheckpointManager:
    """Keeps a run's newest `keep` checkpoints, each in a subfolder named for its step."""

    def __init__(self, folder: str | os.PathLike[str], keep: int = 3) -> None:
        self._steps = _C.StepFolders(os.fsencode(folder), _whole_number("keep", keep))
        self._last: _C.BackgroundSave | None = None

    def save(
        self,
        step: int,
        model: Model | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        extra: object = None,
        *,
        rank_state: object = None,
        process_group: GroupLike | None = None,
        exclude_frozen: bool = False,
    ) -> None:
        """Collective. As `save_async`.

        Once the checkpoint is durable, it removes the older ones that a manager has made and that
        are not to be kept.
        """
        path = self._steps.path_of(_whole_number("step", step))
        contents = _contents(model, optimizer, extra, rank_state, process_group, exclude_frozen)
        self._last = contents.save_async(path, self._steps)

    def wait(self) -> None:
        """Local. As `SaveHandle.wait` for the last `save` that started, if any."""
        if self._last is not None:
            self._last.wait()

    def latest(self, process_group: GroupLike | None = None) -> Path | None:
        """The whole checkpoint with the highest step, if there is one.

        It reads all of that checkpoint, and warns of those that it skips. Local, or collective over
        `process_group`, whose ranks then share the reading.
        """
        path = self._steps.latest(None if process_group is None else comm_of(process_group))
        return None if path is None else Path(os.fsdecode(path))


def load(
    path: str | os.PathLike[str],
    model: Model | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    process_group: GroupLike | None = None,
) -> Any:
    """Restores the model and the optimizer that are given, and returns `extra`.

    Collective, as `save` is. If the checkpoint is damaged or does not fit, all ranks get an error
    that is not fatal, and nothing has changed. The tensors in `extra` are on the CPU.

    `path` may also be a safetensors file, or a folder with `model.safetensors` or with shards and
    their index. These restore only a model, and the result is None.
    """
    model, keeper = _parts_of(model)
    state = None if model is None else _ModelState(model)
    entries = None if state is None else state.entries
    ranks = _comm(model, process_group), _executor(model), keeper
    buffers = ResizedBuffers() if state is None else state.buffers
    with (PlainViews(()) if state is None else state.views).loading(_checked(optimizer)) as plain:
        extra, extra_states, resized = _C.load_checkpoint(
            os.fspath(path), entries, plain, ranks, buffers.find_misfit
        )
    buffers.load(resized)
    if state is not None:
        for name, value in extra_states.items():
            state.extra_state_owners[name].set_extra_state(value)
    return extra


def load_rank_states(path: str | os.PathLike[str]) -> list[Any]:
    """Local. The `rank_state` of each rank that saved the checkpoint."""
    return _C.load_rank_states(os.fspath(path))


def _parts_of(model: _Plain | StateKeeper) -> tuple[_Plain | nn.Module, _C.StateKeeper | None]:
    return model._parts() if isinstance(model, StateKeeper) else (model, None)


def _contents(
    model: Model | None,
    optimizer: torch.optim.Optimizer | None,
    extra: object,
    rank_state: object,
    group: GroupLike | None,
    exclude_frozen: bool,
) -> _C.SaveContents:
    entries, optimizer = None, _checked(optimizer)
    model, keeper = _parts_of(model)
    if model is not None:
        state = _ModelState(model)
        entries, optimizer = state.entries, state.views.optimizer(optimizer)
    ranks = _comm(model, group), _executor(model), keeper
    return _C.SaveContents(entries, optimizer, ranks, extra, rank_state, exclude_frozen)


def _whole_number(name: str, value: int) -> int:
    if not hasattr(value, "__index__") or not -(2**63) <= operator.index(value) < 2**63:
        raise _C.UsageError(f"CheckpointManager needs an int of 64 bits as {name}, not {value!r}.")
    return operator.index(value)


class _ModelState:
    """A model's `state_dict`, holding its real tensors and named as if it had no wrappers."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise _C.UsageError(f"The model must be a Module, but is a {type(model).__name__}.")
        self.entries: dict[str, object] = {}
        self.extra_state_owners: dict[str, nn.Module] = {}
        self.buffers = ResizedBuffers()
        model = _unwrapped(model)
        # This comes first because FSDP2 swaps its parameters in a hook.
        state = model.state_dict(keep_vars=True)
        own = {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())}
        for key, value in state.items():
            name, owner = _locate(model, key)
            leaf = name.rpartition(".")[2]
            self.entries[name] = value
            if nn.parameter.is_lazy(value):
                raise _C.UsageError(f"The model's '{name}' is lazy. Run the model once first.")
            if leaf == _EXTRA_STATE and owner is not None and takes_extra_state(owner):
                self.extra_state_owners[name] = owner
            elif leaf == _EXTRA_STATE or id(value) not in own:
                self.entries[name] = _tensor_behind(value, getattr(owner, leaf, None), name)
            if owner is not None and leaf in owner._buffers:
                self.buffers.owners[name] = owner
        self.views = PlainViews(self.entries.items())
        self.entries = {name: self.views.of(value) for name, value in self.entries.items()}


def _tensor_behind(value: object, attribute: object, name: str) -> torch.Tensor:
    """Loading writes in place, so an entry must share its memory with the module."""
    if (
        isinstance(value, torch.Tensor)
        and isinstance(attribute, torch.Tensor)
        and value.dtype == attribute.dtype
        and value.is_set_to(attribute)
    ):
        return attribute
    raise _C.UsageError(
        f"'{name}' in the model's state_dict could not be restored: it is neither a parameter, a "
        "buffer, nor extra state with a set_extra_state. Remove the hook or override that makes "
        "it, or save the state_dict as extra."
    )


def takes_extra_state(module: nn.Module) -> bool:
    return type(module).set_extra_state is not nn.Module.set_extra_state


def _wrapped_name(module: nn.Module) -> str | None:
    """If `module` is only a wrapper, the name of the child that it wraps."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return "module"
    names = ("_orig_mod", "_checkpoint_wrapped_module")
    return next((name for name in names if name in module._modules), None)


def _unwrapped(module: nn.Module) -> nn.Module:
    while name := _wrapped_name(module):
        module = getattr(module, name)
    return module


def _locate(root: nn.Module, key: str) -> tuple[str, nn.Module | None]:
    """The name of a `state_dict` entry without the wrappers on its way, and its module."""
    *path_names, leaf = key.split(".")
    kept = []
    module: nn.Module | None = root
    if isinstance(root, Pipeline):
        path, module = root._layer_of(key)
        kept = path.split(".") if module is not None else []
        path_names = path_names[len(kept) :]
    for child_name in path_names:
        if module is None or child_name != _wrapped_name(module):
            kept.append(child_name)
        child = getattr(module, child_name, None)
        module = child if isinstance(child, nn.Module) else None
    return ".".join([*kept, leaf]), None if module is None else _unwrapped(module)


def _comm(model: nn.Module | None, group: GroupLike | None) -> _C.Communicator | None:
    """That of `group` or of torch's DDP. With None, C++ finds that of isograd's own classes."""
    if group is None and model is not None:
        for module in model.modules():
            if isinstance(module, DistributedDataParallel):
                return None
            if isinstance(module, nn.parallel.DistributedDataParallel):
                return comm_of(module.process_group)
    return None if group is None else comm_of(group)


def _executor(model: nn.Module | None) -> _C.Executor | None:
    return model._executor if isinstance(model, Pipeline) else None


def _checked(optimizer: torch.optim.Optimizer | None) -> torch.optim.Optimizer | None:
    if not isinstance(optimizer, torch.optim.Optimizer | None):
        raise _C.UsageError(
            f"The optimizer must be a torch.optim.Optimizer, but is a {type(optimizer).__name__}."
        )
    return optimizer
