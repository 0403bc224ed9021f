"""torch's DistributedDataParallel, on isograd's reducer."""

import copy
import functools
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch._C._distributed_c10d import GradBucket
from torch._compile import _disable_dynamo
from torch.distributed.algorithms.join import Joinable, JoinHook
from torch.distributed.utils import _recursive_to
from torch.utils import _pytree

from isograd import _C, _dtensors, _join, _pretrained, _summary, _torch_ddp
from isograd._groups import GroupLike, comm_of, group_or_default
from isograd._outputs import tensors_in
from isograd._tensor_subclasses import share_frozen_subclasses

_MEBIBYTE = 1 << 20


@_torch_ddp.refuse_internals
class DistributedDataParallel(nn.parallel.DistributedDataParallel):
    """Averages a module's gradients over a process group, with the arguments of torch's class.

    Construction is collective. When `backward()` returns, each gradient is the sum of what the
    ranks accumulated, divided by their number, whichever parameters each of them used.
    With `reduce_dtype`, dense floating-point gradients are sent in that dtype.

    It derives from torch's class so that frameworks recognise it, but does not use its reducer.
    """

    # A default for the wrappers that an earlier version has pickled.
    _reduce_dtype: torch.dtype | None = None

    def __init__(
        self,
        module: nn.Module,
        device_ids: Any = None,
        output_device: Any = None,
        dim: int = 0,
        broadcast_buffers: bool | None = None,
        init_sync: bool = True,
        process_group: GroupLike | None = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = True,
        static_graph: bool = False,
        delay_all_reduce_named_params: Any = None,
        param_to_hook_all_reduce: Any = None,
        mixed_precision: Any = None,
        device_mesh: Any = None,
        skip_all_reduce_unused_params: bool = False,
        bucket_cap_mb_list: list[int] | None = None,
        batched_grad_copy: bool = False,
        forward_sync_buffers: bool | None = None,
        lazy_bucket_allocation: bool = False,
        *,
        reduce_dtype: torch.dtype | None = None,
        check_drift: bool = True,
        check_finite: bool = True,
    ) -> None:
        nn.Module.__init__(self)
        Joinable.__init__(self)
        automatic = "the order of the buckets follows that of the gradients"
        _refuse("delay_all_reduce_named_params", delay_all_reduce_named_params, automatic)
        _refuse("param_to_hook_all_reduce", param_to_hook_all_reduce, automatic)
        _refuse("mixed_precision", mixed_precision, "torch.autocast does that")
        _refuse("bucket_cap_mb_list", bucket_cap_mb_list or None, "bucket_cap_mb sets one size")
        _refuse("lazy_bucket_allocation", lazy_bucket_allocation or None, "buckets outlive a step")
        check_dtype("reduce_dtype", reduce_dtype)
        if any(nn.parameter.is_lazy(parameter) for parameter in module.parameters()):
            raise _C.UsageError("The module has lazy parameters. Run it once before wrapping it.")

        if _pretrained.is_unread(module):
            _pretrained.fill(module, torch.device(device_ids[0] if device_ids else "cpu"))

        self.module = module
        self.process_group = _group_of(process_group, device_mesh)
        self.parameters_to_ignore = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
        self.bucket_bytes_cap = int((25 if bucket_cap_mb is None else bucket_cap_mb) * _MEBIBYTE)
        self.gradient_as_bucket_view = gradient_as_bucket_view
        self._checks = check_drift, check_finite
        self._reduce_dtype = reduce_dtype
        initial_buffers = forward_sync_buffers is not None or broadcast_buffers is not False
        self.forward_sync_buffers = initial_buffers and forward_sync_buffers is not False
        self.device = _device_of(module, device_ids, output_device)
        self.device_ids = [self.device.index] if device_ids else None
        # These have no effect here. They exist for code that reads them from torch's class.
        self.device_type = self.device.type
        self.output_device = self.device.index if device_ids else None
        self.dim = dim
        self.find_unused_parameters = find_unused_parameters
        self.static_graph = static_graph
        self.require_forward_param_sync = True
        self.use_side_stream_for_tensor_copies = False

        if type(self).forward is DistributedDataParallel.forward:
            _torch_ddp.refuse_overrides(type(self), DistributedDataParallel)
        _torch_ddp.refuse_optimizers_in_backward(module, self.parameters_to_ignore)
        _dtensors.localize(module, self.process_group, self.parameters_to_ignore)
        if init_sync:
            share_frozen_subclasses(
                module, self.parameters_to_ignore, self.process_group, buffers=initial_buffers
            )
        self._attach(parameters=init_sync, buffers=init_sync and initial_buffers)
        self._reducer.connect()

    def _attach(self, *, parameters: bool, buffers: bool) -> None:
        """Local. Makes the reducer. The flags say which values are first copied from rank 0."""
        options = _C.ReducerOptions()
        options.bucket_bytes = self.bucket_bytes_cap
        options.broadcast_buffers = self.forward_sync_buffers
        options.gradient_as_bucket_view = self.gradient_as_bucket_view
        options.check_drift, options.check_finite = self._checks
        options.reduce_dtype = self._reduce_dtype
        options.share_initial_parameters = parameters
        options.share_initial_buffers = buffers
        self._reducer = self._make_reducer(options)
        self._reducer_syncs_buffers = self.forward_sync_buffers
        # The value of `forward_sync_buffers` at the last `_check_late_settings`.
        self._checked_setting: bool | None = None

    def _check_late_settings(self) -> None:
        """Refuses what torch's class lets a program change after wrapping, and isograd does not."""
        _torch_ddp.refuse_optimizers_in_backward(self.module, self.parameters_to_ignore)
        if self.forward_sync_buffers != self._reducer_syncs_buffers and any(
            name not in self.parameters_to_ignore for name, _ in self.module.named_buffers()
        ):
            raise _C.UsageError(
                "broadcast_buffers or forward_sync_buffers was changed after the model was "
                "wrapped. Pass it to the constructor instead."
            )
        self._checked_setting = self.forward_sync_buffers

    def _make_reducer(self, options: _C.ReducerOptions) -> _C.Reducer:
        find_comm = functools.partial(comm_of, self.process_group)
        return _C.Reducer(self.module, self.parameters_to_ignore, find_comm, options)

    def extra_repr(self) -> str:
        """Local. Says what is sharded."""
        return _summary.of_replicated(self)

    @property
    def broadcast_buffers(self) -> bool:
        """The older name of `forward_sync_buffers`."""
        return self.forward_sync_buffers

    @broadcast_buffers.setter
    def broadcast_buffers(self, value: bool) -> None:
        self.forward_sync_buffers = value

    def _sync_buffers(self) -> None:
        """Collective. Gives all ranks the buffers of the group's first."""
        self._reducer.share_buffers()

    def _set_static_graph(self) -> None:
        self.static_graph = True

    def will_sync_module_buffers(self) -> bool:
        """Always False: buffers are broadcast after a step, and torch asks about before forward."""
        return False

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            _C.begin_step()
        if self._join_config.enable:
            self._begin_joinable_forward()
        try:
            if self.device_ids:
                inputs, kwargs = _moved(inputs, self.device), _moved(kwargs, self.device)
            output = self.module(*inputs, **kwargs)
        except Exception as error:
            self._abort_forward(error)
            raise
        return self._track(output) if torch.is_grad_enabled() else output

    def _begin_joinable_forward(self) -> None:
        """Raises before forward, which may have collectives, if `Join` is to end the loop."""
        if self._join_config.throw_on_early_termination and torch.is_grad_enabled():
            _join.notify(self)

    @_disable_dynamo
    def _abort_forward(self, error: Exception) -> None:
        """Tells the other ranks that the backward pass which they will wait for is not coming."""
        # One exception aborts one step, even if it passes through several wrappers.
        has_aborted = isinstance(error, _C.StepAbortedError) or hasattr(error, "_isograd_aborted")
        if torch.is_grad_enabled() and not has_aborted and self._reducer.abort_forward():
            vars(error)["_isograd_aborted"] = True

    @_disable_dynamo
    def track(self, loss: torch.Tensor) -> torch.Tensor:
        """Returns a tensor to call `backward()` on in place of `loss`.

        This rank then takes part in the step even if the loss depends on no parameter, and an
        exception anywhere in the backward pass aborts the step on all ranks.
        """
        if not isinstance(loss, torch.Tensor):
            raise _C.UsageError(f"track needs a tensor, but got {type(loss).__name__}.")
        return self._reducer.track_loss(loss)

    @_disable_dynamo
    def _track(self, output: Any) -> Any:
        """Lets a backward pass through `output` take part even if it reaches no parameter."""
        if self._checked_setting is not self.forward_sync_buffers:
            self._check_late_settings()
        self._reducer.follow_resizes()
        tensors = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
        if any(tensor.is_leaf for tensor in tensors):
            # A hook on a leaf would outlive this step.
            output = _pytree.tree_map_only(torch.Tensor, _off_the_leaf, output)
            tensors = list(tensors_in(output))
        for tensor in tensors:
            if not tensor.is_leaf:
                self._reducer.track(tensor)
        return output

    @property
    def require_backward_grad_sync(self) -> bool:
        """False under `no_sync`."""
        return self._reducer.sync

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, sync: bool) -> None:
        self._reducer.sync = bool(sync)

    @property
    def require_manual_backward_finalization(self) -> bool:
        """Always False: gradients are complete when `backward()` returns."""
        return False

    @require_manual_backward_finalization.setter
    def require_manual_backward_finalization(self, required: bool) -> None:
        if required:
            raise _C.UsageError(
                "isograd does not take require_manual_backward_finalization: gradients are "
                "complete when backward() returns. Leave it and finalize_backward() out."
            )

    @property
    def should_finalize_after_backward(self) -> bool:
        return False

    def count_samples(self, count: int | torch.Tensor) -> None:
        """Says that the coming backward's loss is a sum over `count` items.

        The gradient is then divided by the total count, over all ranks and all backward passes
        since it was cleared, instead of by the number of ranks. Call it before each such pass, on
        every rank.
        """
        if count != int(count):
            raise _C.UsageError(f"count_samples got {count}, but a count is a whole number.")
        self._reducer.count_samples(int(count))

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        """Registers a hook as torch does. It runs once per bucket, after the backward pass."""
        if not callable(hook):
            raise _C.UsageError(f"A communication hook must be callable, but got {hook!r}.")
        self._reducer.set_hook(functools.partial(_run_hook, hook, state))

    def join_hook(self, **kwargs: Any) -> JoinHook:
        self._reducer.check_joinable()
        self._reducer.divide_by_all_ranks(kwargs.get("divide_by_initial_world_size", True))
        return _join.ShadowSteps(self, self._reducer)

    def __deepcopy__(self, memo: dict[int, Any]) -> "DistributedDataParallel":
        twin = memo[id(self)] = object.__new__(type(self))
        twin._restore(copy.deepcopy(self._copyable_state(), memo), self.process_group)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        if self.process_group is not dist.group.WORLD:
            raise _C.UsageError(
                "Only a wrapper on the default process group can be pickled. Save its `module`."
            )
        return self._copyable_state()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._restore(state, group_or_default(None))

    def _copyable_state(self) -> dict[str, Any]:
        own = ("_reducer", "process_group", "_join_config", "_compiled_call_impl")
        return {name: value for name, value in vars(self).items() if name not in own}

    def _restore(self, state: dict[str, Any], group: dist.ProcessGroup) -> None:
        """Local, so one rank alone can make a copy, which first communicates in backward."""
        nn.Module.__setstate__(self, state)  # type: ignore[no-untyped-call]
        Joinable.__init__(self)
        self.process_group = group
        self._attach(parameters=False, buffers=False)

    def _get_ddp_logging_data(self) -> dict[str, Any]:
        """Frameworks read it for hints about torch's flags, none of which matter here."""
        return {}

    def _log_and_throw(self, err_type: type[Exception], err_msg: str) -> None:
        raise err_type(err_msg)

    def __getattr__(self, name: str) -> Any:
        if name in ("reducer", "logger"):
            raise AttributeError(
                f"isograd's DistributedDataParallel has no `{name}`, so code that reaches into "
                "torch's is not supported."
            )
        return nn.Module.__getattr__(self, name)


def check_dtype(name: str, dtype: object) -> None:
    if not isinstance(dtype, torch.dtype | None):
        raise _C.UsageError(f"{name} takes a dtype, such as torch.bfloat16, but got {dtype!r}.")


def _refuse(name: str, value: object, reason: str) -> None:
    if value is not None:
        raise _C.UsageError(f"isograd does not take {name}: {reason}. Leave the argument out.")


def _device_of(module: nn.Module, device_ids: Any, output_device: Any) -> torch.device:
    """The module's device, which is the only one that the arguments may name."""
    devices = (parameter.device for parameter in module.parameters())
    device = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
    for name, given in (("device_ids", device_ids or ()), ("output_device", [output_device])):
        for each in given:
            named = torch.device(device.type, each) if isinstance(each, int) else each
            if named is not None and (
                device.type == "cpu"
                or len(given) > 1
                or torch.device(named) not in (device, torch.device(device.type))
            ):
                _refuse(name, each, f"the module is on {device}, and a rank has one device")
    return device


def _moved(value: Any, device: torch.device) -> Any:
    """Moves the tensors that torch's class would, but is much faster if none needs moving."""
    items = value.values() if isinstance(value, dict) else value
    if all(isinstance(item, torch.Tensor) and item.device == device for item in items):
        return value
    return _recursive_to(value, device, False)[0]


def _group_of(group: GroupLike | None, mesh: Any) -> dist.ProcessGroup:
    if mesh is None:
        return group_or_default(group)
    if group is not None or mesh.ndim != 1:
        raise _C.UsageError("Give either a process_group or a device_mesh of one dimension.")
    return cast("dist.ProcessGroup", mesh.get_group())


def _run_hook(hook: Callable[..., Any], state: object, bucket: GradBucket) -> torch.Tensor:
    future = hook(state, bucket)
    result = future.wait() if isinstance(future, torch.Future) else None
    if not isinstance(result, torch.Tensor):
        raise _C.UsageError("A communication hook must return a torch.futures.Future of a tensor.")
    return result


def _off_the_leaf(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view_as(tensor) if tensor.requires_grad and tensor.is_leaf else tensor
