"""Accelerate's `Accelerator`, on isograd's wrappers."""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import accelerate
import torch
import torch.distributed as dist
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import (
    DDPCommunicationHookType,
    DistributedType,
    DynamoBackend,
    InitProcessGroupKwargs,
)
from torch import Tensor, nn
from torch.distributed.algorithms.join import Join
from torch.optim import Optimizer

from isograd import _C, _frameworks
from isograd._blocks import repeated_blocks
from isograd._checkpoint import load, save
from isograd._clipping import clip_parameters
from isograd._data_parallel import DistributedDataParallel
from isograd._groups import chosen_timeout
from isograd._init import init
from isograd._managed_wrapper import ManagedDataParallel

__all__ = ["Accelerator"]

_ENGINES = (DistributedType.DEEPSPEED, DistributedType.FSDP, DistributedType.MEGATRON_LM)


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Takes Accelerate's arguments, and the `sharding` level, which is ZeRO's stage from 0 to 3.

    Construction is collective, and starts the job unless a default process group exists. So are
    `prepare`, `save_state` and `load_state`, and at level 3 `get_state_dict` and `save_model`.
    Above level 0, `prepare` turns an optimizer into a `ShardedOptimizer` in place.
    """

    _optimizers: list[Any]
    step: int

    def __init__(self, *args: Any, sharding: int = 0, **kwargs: Any) -> None:
        level = _frameworks.checked_level(sharding)
        if not torch.accelerator.is_available():
            # Otherwise Accelerate would take each rank for a process that is alone.
            kwargs["cpu"] = True
        _start_job(kwargs.get("kwargs_handlers") or ())
        super().__init__(*args, **kwargs)
        self._set_up(level)

    @classmethod
    def _convert(cls, accelerator: Any, level: int) -> None:
        """Turns one of Accelerate's own, which has not been used yet, into this class in place."""
        _start_job(())
        accelerator.__class__ = cls
        accelerator._set_up(level)

    def _set_up(self, level: int) -> None:
        if self.distributed_type in _ENGINES or self.parallelism_config:
            raise _C.UsageError(
                "isograd takes the place of DeepSpeed, FSDP, Megatron-LM and parallelism_config. "
                "Leave them out, and choose a level with `sharding`."
            )
        if self.num_processes != dist.get_world_size():
            raise _C.UsageError(
                f"The job has {dist.get_world_size()} ranks, but Accelerate sees "
                f"{self.num_processes}. Call isograd.init() before you make any of its objects, "
                "such as TrainingArguments. To train on CPUs, give the Trainer use_cpu=True."
            )
        if level > 0 and self.project_configuration.save_on_each_node:
            raise _C.UsageError(
                "With sharding, no host has a whole checkpoint. Leave save_on_each_node out, and "
                "save to a folder that all ranks see."
            )
        if level > 1 and getattr(self.ddp_handler, "comm_hook", None) not in (
            None,
            DDPCommunicationHookType.NO,
        ):
            raise _C.UsageError(
                "sharding=2 and 3 do not take a comm_hook. Leave it out, or use sharding=1."
            )
        self._level = level
        self._is_saving_state = False
        # By model. The Trainer calls `free_memory`, and then goes on using its wrapper.
        self._wrappers: weakref.WeakValueDictionary[nn.Module, DistributedDataParallel]
        self._wrappers = weakref.WeakValueDictionary()
        self._kept_wrappers: list[DistributedDataParallel] = []

    def free_memory(self, *objects: Any) -> Any:
        self._kept_wrappers = []
        return super().free_memory(*objects)

    def prepare(self, *args: Any, device_placement: list[Any] | None = None) -> Any:
        # An optimizer needs its parameters on their device, and a wrapper needs its optimizers.
        for each, placement in zip(args, device_placement or [None] * len(args), strict=False):
            if isinstance(each, nn.Module):
                self._place(each, placement)
        if self._level > 0:
            args = tuple(self.prepare_optimizer(x) if isinstance(x, Optimizer) else x for x in args)
        return super().prepare(*args, device_placement=device_placement)

    def _place(self, model: nn.Module, device_placement: bool | None) -> None:
        is_wanted = self.device_placement if device_placement is None else device_placement
        # Accelerate leaves a model alone that transformers has spread or quantized on its devices.
        is_wanted = is_wanted and not hasattr(model, "hf_device_map")
        if is_wanted or _frameworks.has_meta_parameters(model):
            _frameworks.place(model, self.device, self._level)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        """Collective. With `evaluation_mode` it returns the model itself, at level 3 sharded."""
        if isinstance(model, nn.parallel.DistributedDataParallel):
            if self._wrappers.get(model.module) is not model:
                raise _C.UsageError("The model is wrapped already. Pass its `module` instead.")
            model, evaluation_mode = model.module, False
        wrapper = self._wrappers.get(model)
        if model not in self._models:
            if wrapper is None:
                self._place(model, device_placement)
                self._set_precision_and_compile(model)
            self._models.append(model)
        if wrapper is None and (
            not evaluation_mode or self._level == 3 or _frameworks.has_meta_parameters(model)
        ):
            wrapper = self._wrap(model)
        return model if evaluation_mode or wrapper is None else wrapper

    def _set_precision_and_compile(self, model: nn.Module) -> None:
        with _set(self, "_models", []):
            super().prepare_model(model, device_placement=False, evaluation_mode=True)
        vars(model).pop("_is_accelerate_prepared", None)
        plugin = self.state.dynamo_plugin
        if plugin.backend != DynamoBackend.NO:
            # In place, unlike the copy that Accelerate has returned, so that the names stay.
            for each in repeated_blocks(model) if plugin.use_regional_compilation else [model]:
                each.compile(**plugin.to_kwargs())

    def _wrap(self, model: nn.Module) -> DistributedDataParallel:
        options = self.ddp_handler.to_kwargs() if self.ddp_handler else {}
        wrapper = _frameworks.wrap(model, self._inner_optimizers, self._level, self.device, options)
        if self.ddp_handler:
            self.ddp_handler.register_comm_hook(wrapper)
        self._wrappers[model] = wrapper
        self._kept_wrappers.append(wrapper)
        return wrapper

    @property
    def _inner_optimizers(self) -> list[Optimizer]:
        return [each.optimizer for each in self._optimizers]

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        is_prepared = isinstance(optimizer, AcceleratedOptimizer)
        _frameworks.shard_optimizer(optimizer.optimizer if is_prepared else optimizer, self._level)
        if self._level == 0:
            return super().prepare_optimizer(optimizer, device_placement)
        # Placement would ask for the whole state. A shard's state is on its parameter's device.
        prepared = super().prepare_optimizer(optimizer, device_placement=False)
        prepared._is_accelerate_prepared = True
        for model, wrapper in list(self._wrappers.items()):
            if isinstance(wrapper, ManagedDataParallel):
                wrapper._use_optimizers(_frameworks.optimizers_of(model, self._inner_optimizers))
        return prepared

    def clip_grad_norm_(
        self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Any:
        if self._level < 2:
            return super().clip_grad_norm_(parameters, max_norm, norm_type)
        self.unscale_gradients()
        return clip_parameters(parameters, max_norm, norm_type)

    def clip_grad_value_(self, parameters: Iterable[Tensor], clip_value: float) -> None:
        if self._level > 1:
            raise _C.UsageError(
                "sharding=2 and 3 do not support clip_grad_value_. Use clip_grad_norm_, or "
                "sharding=1."
            )
        super().clip_grad_value_(parameters, clip_value)

    @contextlib.contextmanager
    def join_uneven_inputs(
        self, joinables: Iterable[Any], even_batches: bool | None = None
    ) -> Iterator[None]:
        """As Accelerate's, but also on CPUs, and with the models' sharded optimizers."""
        joinables = [each for each in joinables if not isinstance(each, AcceleratedOptimizer)]
        models = nn.ModuleList(each for each in joinables if isinstance(each, nn.Module))
        optimizers = _frameworks.optimizers_of(models, self._inner_optimizers)
        with contextlib.ExitStack() as stack:
            for loader in self._dataloaders if even_batches is not None else ():
                if hasattr(loader.batch_sampler, "even_batches"):
                    stack.enter_context(_set(loader.batch_sampler, "even_batches", even_batches))
            for each in optimizers:
                # A rank that has joined waits for `step`, also after an overflow.
                stack.enter_context(_set(each, "_step_supports_amp_scaling", True))
            with Join(list(dict.fromkeys([*joinables, *optimizers]))):
                yield

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        """At level 3 it is collective, and empty except on the main process, as with FSDP."""
        if self._is_saving_state:
            return {}
        if not _frameworks.has_sharded_parameters(model):
            return super().get_state_dict(model, unwrap)
        model = self.unwrap_model(model) if unwrap else model
        state = _frameworks.gather_state_dict(model, "cpu" if self.is_main_process else "meta")
        return state if self.is_main_process else {}

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        """Above level 0, the models and optimizers go into isograd checkpoints in the folder."""
        if self._level == 0:
            return super().save_state(*args, **kwargs)

        def hook(_models: list[nn.Module], weights: list[Any], folder: str) -> None:
            self._transfer(save, folder, weights)

        with (
            self.register_save_state_pre_hook(hook),
            _set(self, "_optimizers", list(self._optimizers)),
            _set(self, "_is_saving_state", True),
        ):
            return super().save_state(*args, **kwargs)

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        """Loads a state that was saved at any level and on any number of ranks."""

        def hook(models: list[nn.Module], folder: str) -> None:
            if Path(folder, _frameworks.CHECKPOINT).is_dir():
                self._transfer(load, folder, models)

        with (
            self.register_load_state_pre_hook(hook),
            _set(self, "_optimizers", list(self._optimizers)),
        ):
            super().load_state(*args, **kwargs)
        # The count of micro-batches is in a file for each rank, which a new rank does not find.
        self.step = accelerate.utils.broadcast_object_list([self.step])[0]

    def _transfer(
        self, save_or_load: Callable[..., Any], folder: str | os.PathLike[str], left: list[Any]
    ) -> None:
        """Saves or loads the models and optimizers, and empties the lists `left` to Accelerate."""
        call = functools.partial(save_or_load, process_group=dist.group.WORLD)
        first, *others = [each.optimizer for each in self._optimizers] or [None]
        call(Path(folder, _frameworks.CHECKPOINT), _holder_of(self._models, first), first)
        # A checkpoint holds one optimizer.
        for index, each in enumerate(others, 1):
            call(Path(folder, f"{_frameworks.CHECKPOINT}_{index}"), _holder_of([], each), each)
        left.clear()
        self._optimizers.clear()


def _start_job(handlers: Iterable[object]) -> None:
    if not dist.is_initialized():
        given = next((each for each in handlers if isinstance(each, InitProcessGroupKwargs)), None)
        options = {} if given is None else given.to_kwargs()
        init(options.get("init_method") or "", timeout=chosen_timeout(options.get("timeout")))


def _holder_of(models: list[nn.Module], optimizer: Optimizer | None) -> nn.Module:
    """A module with `models` and the optimizer's other parameters, which a checkpoint must name."""
    holder = nn.ModuleList(models)
    held = set(holder.parameters())
    groups = [] if optimizer is None else optimizer.param_groups
    return holder.append(nn.ParameterList(p for g in groups for p in g["params"] if p not in held))


@contextlib.contextmanager
def _set(target: object, name: str, value: object) -> Iterator[None]:
    old = getattr(target, name)
    setattr(target, name, value)
    try:
        yield
    finally:
        setattr(target, name, old)
