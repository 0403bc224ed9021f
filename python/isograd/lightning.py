"""A strategy for Lightning's Trainer, on isograd's wrappers."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any
from unittest import mock

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.fabric.utilities.device_dtype_mixin import _update_properties
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torch.optim import Optimizer

from isograd import _C, _frameworks
from isograd._clipping import clip_parameters
from isograd._groups import chosen_timeout
from isograd._init import init
from isograd._managed_wrapper import ManagedDataParallel

__all__ = ["Strategy"]


class Strategy(DDPStrategy):
    """Takes `DDPStrategy`'s arguments, and the `sharding` level, which is ZeRO's stage from 0 to 3.

    It starts the job unless a default process group exists. Above level 0, it turns the optimizers
    of `configure_optimizers` into `ShardedOptimizer`s in place. Checkpoints are Lightning's usual
    files, which rank 0 gathers in CPU memory.
    """

    def __init__(self, *args: Any, sharding: int = 0, **kwargs: Any) -> None:
        self._level = _frameworks.checked_level(sharding)
        super().__init__(*args, **kwargs)
        if self._model_averaging_period is not None:
            raise _C.UsageError(
                "isograd keeps the ranks' weights equal, so it does not take "
                "model_averaging_period. Leave it out, or use Lightning's DDPStrategy."
            )
        if self._level > 1:
            hook = {"ddp_comm_hook": self._ddp_comm_hook} if self._ddp_comm_hook else {}
            _frameworks.sharded_options(self._ddp_kwargs | hook)
        # The arguments of a `load_model_state_dict` that waits for the parameters to get memory.
        self._postponed_load: tuple[Mapping[str, Any], bool] | None = None
        # Undoes what `setup` has changed in the Trainer.
        self._until_teardown = contextlib.ExitStack()

    def setup_environment(self) -> None:
        started = dist.get_world_size() if dist.is_initialized() else os.environ.get("WORLD_SIZE")
        expected = self.num_nodes * self.num_processes
        if int(started or expected) != expected:
            raise _C.UsageError(
                f"The job has {started} ranks, but the Trainer's devices and num_nodes make "
                f"{expected}. Set devices to the number of ranks on each host."
            )
        super().setup_environment()

    def setup_distributed(self) -> None:
        if not dist.is_initialized() and self.process_group_backend is None:
            self.set_world_ranks()
            cluster = self.cluster_environment
            assert cluster is not None
            init(
                f"tcp://{cluster.main_address}:{cluster.main_port}",
                rank=self.global_rank,
                world_size=self.world_size,
                timeout=chosen_timeout(self._timeout),
            )
        super().setup_distributed()

    def setup(self, trainer: pl.Trainer) -> None:
        """Unlike `DDPStrategy`'s, it makes the optimizers first, because the wrapper takes them."""
        assert self.accelerator is not None and self.model is not None
        self.accelerator.setup(trainer)
        is_fitting = trainer.state.fn == TrainerFn.FITTING
        if is_fitting and self._level > 1:
            self._take_over_clipping(trainer)
        if is_fitting and self._layer_sync:
            self.model = self._layer_sync.apply(self.model)
        self.precision_plugin.convert_module(self.model)
        self.model_to_device()
        if is_fitting:
            self.setup_optimizers(trainer)
        self.configure_ddp()
        self.setup_precision_plugin()
        if self._postponed_load is not None:
            arguments, self._postponed_load = self._postponed_load, None
            super().load_model_state_dict(*arguments)
        if self._level == 3:
            assert isinstance(self.model, ManagedDataParallel)
            callback, callbacks = _EvaluationInLockstep(self.model), vars(trainer)["callbacks"]
            callbacks.insert(0, callback)
            self._until_teardown.callback(callbacks.remove, callback)

    def model_to_device(self) -> None:
        assert self.model is not None
        _frameworks.place(self.model, self.root_device, self._level)
        # `to` sets a LightningModule's `device`, but cannot move meta or sharded parameters.
        _update_properties(self.model, device=self.root_device)

    def setup_optimizers(self, trainer: pl.Trainer) -> None:
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers:
            _frameworks.shard_optimizer(optimizer, self._level)
        # The assignment renews Lightning's wrappers, which derive from the optimizers' classes.
        self.optimizers = list(self.optimizers)
        if isinstance(self.model, ManagedDataParallel):
            self.model._use_optimizers(_frameworks.optimizers_of(self.model, self.optimizers))

    def _setup_model(self, model: torch.nn.Module) -> torch.nn.parallel.DistributedDataParallel:
        options = self._ddp_kwargs
        return _frameworks.wrap(model, self.optimizers, self._level, self.root_device, options)

    def _take_over_clipping(self, trainer: pl.Trainer) -> None:
        """Clipping is a method of the precision plugin, which may be of any class."""
        if trainer.gradient_clip_algorithm == "value" and trainer.gradient_clip_val:
            _refuse_clipping_by_value()
        methods: dict[str, Any] = {
            "clip_grad_by_norm": _clip_by_norm,
            "clip_grad_by_value": _refuse_clipping_by_value,
        }
        self._until_teardown.enter_context(mock.patch.multiple(self.precision_plugin, **methods))

    def pre_backward(self, closure_loss: Tensor) -> None:
        """Does nothing. `DDPStrategy` drives torch's reducer here, which isograd does not use."""

    def post_backward(self, closure_loss: Tensor) -> None:
        """Does nothing, as `pre_backward`."""

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """The mean of integers is not rounded, because Lightning weights metrics by such a mean."""
        is_mean = isinstance(reduce_op, str) and reduce_op.lower() in ("mean", "avg")
        is_integer = isinstance(tensor, Tensor) and not tensor.is_floating_point()
        if is_mean and is_integer and dist.is_initialized():
            return super().reduce(tensor.clone(), group, "sum") / dist.get_world_size(group)
        return super().reduce(tensor, group, reduce_op)

    def _lockstep(self) -> contextlib.AbstractContextManager[None]:
        if isinstance(self.model, ManagedDataParallel):
            return self.model._lockstep()
        return contextlib.nullcontext()

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._lockstep():
            return super().validation_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._lockstep():
            return super().test_step(*args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._lockstep():
            return super().predict_step(*args, **kwargs)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        if self._level < 3 or self.lightning_module is None:
            return super().lightning_module_state_dict()
        device = "cpu" if self.is_global_zero else "meta"
        return _frameworks.gather_state_dict(self.lightning_module, device)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        if _frameworks.has_meta_parameters(self.lightning_module):
            self._postponed_load = checkpoint, strict
        else:
            super().load_model_state_dict(checkpoint, strict)

    def teardown(self) -> None:
        """Above level 0 the model stays on its device, with its shards. At level 3, wrapped."""
        self._postponed_load = None
        self._until_teardown.close()
        module = self.lightning_module
        if self._level == 0 or module is None or module._trainer is None:
            super().teardown()
            return
        if module.trainer.state.fn == TrainerFn.FITTING and self._layer_sync:
            self._layer_sync.revert(module)
        wrapper = self.model
        # With no module, `DDPStrategy` has nothing to move to the CPU.
        self._lightning_module = None
        try:
            super().teardown()
        finally:
            self._lightning_module = module
            self.model = wrapper if self._level == 3 else module


class _EvaluationInLockstep(pl.Callback):
    """Lets the ranks have different numbers of batches. It comes before the other callbacks."""

    def __init__(self, wrapper: ManagedDataParallel) -> None:
        self._wrapper = wrapper
        self._block = contextlib.ExitStack()

    def on_predict_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._block.enter_context(self._wrapper._lockstep())

    def _begin(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._block.enter_context(self._wrapper._lockstep())
        # Lightning reduces the metrics after each loader's last batch, and has no hook before that.
        loop = trainer._evaluation_loop
        reduce_metrics = loop._store_dataloader_outputs

        def wait_and_reduce() -> None:
            self._wrapper._wait_in_lockstep()
            reduce_metrics()

        self._block.enter_context(mock.patch.object(loop, reduce_metrics.__name__, wait_and_reduce))

    def _end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._block.close()

    on_validation_epoch_start = on_test_epoch_start = _begin
    on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = _end

    def on_exception(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        self._block.__exit__(type(exception), exception, exception.__traceback__)


def _clip_by_norm(optimizer: Any, clip_val: float) -> None:
    inner: Optimizer = (
        optimizer.optimizer if isinstance(optimizer, LightningOptimizer) else optimizer
    )
    parameters = [parameter for group in inner.param_groups for parameter in group["params"]]
    clip_parameters(parameters, clip_val, 2)


def _refuse_clipping_by_value(*args: object, **kwargs: object) -> None:
    raise _C.UsageError(
        'sharding=2 and 3 do not support gradient_clip_algorithm="value". Use "norm", or '
        "sharding=1."
    )
