"""Pipeline parallelism, with data parallelism over the replicas of each stage."""

import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import _IncompatibleKeys

from isograd import (
    _C,
    _dtensors,
    _loss_scaling,
    _pretrained,
    _slices,
    _splitting,
    _stage_memory,
    _stage_units,
    _units,
)
from isograd._groups import GroupLike, comm_of, group_or_default
from isograd._losses import Loss
from isograd._pipeline_call import CallAdapter
from isograd._sharded_optimizer import ShardedOptimizer
from isograd._split_modules import ModelStart
from isograd._unwritten import Slot

#: By the ranks of a pipeline and its number of stages. torch keeps a group until it is destroyed,
#: and an optimizer may outlive its pipeline, so pipelines of the same layout share one data group.
_data_groups: weakref.WeakValueDictionary[tuple[tuple[int, ...], int], dist.ProcessGroup] = (
    weakref.WeakValueDictionary()
)


class Pipeline(nn.Module):
    """Trains a model on a process group's ranks, each of which runs one stage of one replica.

    `model` is a `Sequential`, a list of modules and functions that make one, a module that torch.fx
    can trace, or a module with repeated blocks, such as a model of transformers. The last kind
    loses the weights of other stages. `loss_fn(output, targets)` gives a micro-batch's loss, or
    that and the number of items behind it. Construction and calls are collective over the whole
    group, and every rank of a replica passes that replica's batch. Its tensors are split along
    dimension 0, unless they are in a `Whole`.

    The stage's tensors on the meta device get memory on `device`, and values from the files of
    `from_pretrained`, from `initialize(module)`, from `reset_parameters` or from a checkpoint.
    """

    #: The whole model, without other stages' weights. None if the pipeline has no need of it.
    _unsplit: nn.Module | None

    def __init__(
        self,
        model: nn.Module | Iterable[nn.Module | _splitting.Factory],
        loss_fn: Callable[[Any, Any], Loss],
        stages: int | None = None,
        microbatches: int | None = None,
        *,
        schedule: str = "1f1b",
        chunks: int | None = None,
        balance: Sequence[int] | None = None,
        split_at: Sequence[str] | str | None = None,
        shared: str = "replicate",
        reduction: str = "mean",
        recompute: bool = False,
        device: torch.device | str | None = None,
        initialize: Callable[[nn.Module], object] | None = None,
        bucket_cap_mb: float = 25,
        process_group: GroupLike | None = None,
        check_drift: bool = True,
        check_finite: bool = True,
    ) -> None:
        super().__init__()
        device = None if device is None else torch.empty(0, device=device).device
        options = _C.PipelineOptions(
            stages,
            microbatches,
            schedule,
            chunks,
            shared,
            reduction,
            recompute,
            device,
            int(bucket_cap_mb * 2**20),
            check_drift,
            check_finite,
        )
        self.process_group = group_or_default(process_group)
        topology = _C.PipelineTopology(comm_of(self.process_group), options)
        self.stage, self.stages = topology.stage, topology.stages
        self.replica, self.replicas = topology.replica, topology.replicas
        self._last_virtual_stage = topology.virtual_stages - 1
        self._loss_fn = functools.partial(loss_fn)  # So a module is not registered as a child.

        for each in model if isinstance(model, list | tuple) else [model]:
            if isinstance(each, nn.Module):
                _dtensors.localize(each, self.process_group)
        if isinstance(model, nn.Module):
            ModelStart.remove_from(model)
        cuts = [split_at] if isinstance(split_at, str) else list(split_at or ())
        split = _splitting.split(model, topology, list(balance or ()), cuts)
        self._components = [
            each for each in split.components if each.virtual_stage % self.stages == self.stage
        ]
        self._transient = split.transient
        self._traced, self._replayed = split.traced, split.replayed
        self._virtual_stages = nn.ModuleDict()
        # This bypasses `__setattr__`, which would register a child.
        vars(self)["_unsplit"] = model if split.replayed else _splitting.without_weights(model)
        self._unwritten: list[Slot] = []
        # Every module of the model by its path, without keeping other stages' weights alive.
        self._paths = weakref.WeakKeyDictionary(
            {
                module: path
                for name, root in _roots_of(model, split.components).items()
                for path, module in root.named_modules(prefix=name)
            }
        )
        real = {s.name for s in _all_slots(model, split.components) if not s.tensor.is_meta}
        files = _pretrained.checksums_of(model) if isinstance(model, nn.Module) else set()
        real_on_rank_0, first_files = _stage_memory.of_rank_0((real, files), self.process_group)

        def own_tensors() -> set[torch.Tensor]:
            return {tensor for each in self._components for tensor in each.own_tensors()}

        def build() -> list[_C.LayerTensors | None]:
            if files and first_files:
                _pretrained.refuse_other_files(first_files, files, self.process_group.rank())
            _splitting.build(self._components)
            chains = range(self.stage, topology.virtual_stages, self.stages)
            for virtual_stage in chains if self._traced is None else ():
                layers: list[Any] = [
                    each.owner
                    for each in self._components
                    if each.virtual_stage == virtual_stage and isinstance(each.owner, nn.Module)
                ]
                holder = nn.ModuleList(layers) if self._replayed else nn.Sequential(*layers)
                self._virtual_stages[str(virtual_stage)] = holder
            own, target = own_tensors(), device or torch.device("cpu")
            if any(tensor.is_meta for tensor in own):
                whole = nn.ModuleList(_roots_of(model, split.components).values())
                _pretrained.fill(model if isinstance(model, nn.Module) else whole, target, only=own)
                slots = [slot for slot in _all_slots(model, split.components) if slot.tensor in own]
                self._unwritten = _stage_memory.materialize(
                    slots, real_on_rank_0, target, initialize
                )
            if device is not None:
                _move(self._components, device)
            return [component.tensors() for component in split.components]

        self._executor = _C.Executor(
            topology, build, [each.virtual_stage for each in split.components], options
        )
        self.data_group = _data_group(self.process_group, topology)
        if self._replayed is not None:
            self._replayed.keep_only(own_tensors())

    def shard(
        self,
        optimizer: ShardedOptimizer,
        shard_parameters: Iterable[nn.Module] | Literal["auto"] = (),
        *,
        keep_mb: float = 1024,
    ) -> None:
        """Shards the stage's gradients (level 2), and the weights of some modules (level 3).

        `optimizer` is over `data_group`. Listed modules of other stages are ignored, and "auto"
        lists the stage's layers. Weights that stages share stay whole.

        Up to `keep_mb` of the weights stay gathered for all micro-batches of a call, and the others
        are gathered for each use. A stage with more weights than that also reduces its gradients
        after each micro-batch, and not once in a call.
        """
        if not isinstance(optimizer, ShardedOptimizer):
            raise _C.UsageError(f"shard needs a ShardedOptimizer, but got {optimizer!r}.")
        if not keep_mb >= 0:
            raise _C.UsageError(f"keep_mb is {keep_mb}, but must be 0 or more.")
        units = _stage_units.units_of(shard_parameters, self._components, self._paths)
        keep_bytes = int(min(keep_mb * 2**20, 2**62))
        self._executor.shard(optimizer._own_impl(), list(units.items()), keep_bytes)
        for unit in units:
            _units.attach(unit, None)

    def train(self, mode: bool = True) -> "Pipeline":
        if self._replayed is not None:
            self._replayed.model.train(mode)
        return super().train(mode)

    def forward_backward(
        self, inputs: Any, targets: Any, loss_scale: float | torch.Tensor = 1.0
    ) -> torch.Tensor:
        """Adds to `.grad` the gradient of the mean loss over all replicas, and returns that loss.

        The gradient is multiplied by `loss_scale`. If any is not finite, all stages' gradients
        become NaN. If a stage raises, all ranks get a `StepAbortedError`, and the gradients are as
        they were.
        """
        call = CallAdapter(self, inputs, targets, grad_enabled=True)
        loss = self._executor.forward_backward(*call.arguments, float(loss_scale))
        _loss_scaling.record_step(self, overflowed=self._executor.overflowed)
        return torch.tensor(loss)

    def evaluate(self, inputs: Any, targets: Any) -> torch.Tensor:
        """The mean loss over all replicas, with no backward."""
        call = CallAdapter(self, inputs, targets, grad_enabled=False)
        return torch.tensor(self._executor.evaluate(*call.arguments))

    def forward(self, inputs: Any) -> Any:
        """The model's output for this replica's batch on the last stage, and None on the others."""
        call = CallAdapter(self, inputs, None, grad_enabled=False)
        outputs = self._executor.forward(call.arguments[0], call.compute_outputs)
        return None if call.output is None else call.output.filled(outputs)

    def clip_grad_norm(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """As `ShardedOptimizer.clip_grad_norm`, over all stages. A shared weight counts once."""
        norm = self._executor.clip_grad_norm(float(max_norm), float(norm_type))
        return norm.to(torch.get_default_dtype())

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        """The parameters that this rank updates, named as in the unsplit model."""
        return self._named(prefix, remove_duplicate, buffers=False)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, torch.Tensor]]:
        return self._named(prefix, remove_duplicate, buffers=True)

    def _named(self, prefix: str, once: bool, *, buffers: bool) -> Iterator[tuple[str, Any]]:
        for tensor, names, is_buffer, is_own in self._executor.tensors():
            if is_own and is_buffer == buffers:
                for name in names[:1] if once else names:
                    yield f"{prefix}.{name}" if prefix else name, tensor

    def state_dict(  # type: ignore[override]
        self,
        *,
        destination: dict[str, Any] | None = None,
        prefix: str = "",
        keep_vars: bool = False,
    ) -> dict[str, Any]:
        """This stage's entries of the unsplit model's `state_dict`.

        Local, unless weights are sharded or split, and `keep_vars` is false.
        """
        state: dict[str, Any] = OrderedDict()
        for component in self._components:
            if isinstance(component.owner, nn.Module):
                state |= component.owner.state_dict(prefix=f"{component.path}.", keep_vars=True)
            elif component.path not in self._transient:
                state[component.path] = component.owner
        for tensor, names, _, is_own in self._executor.tensors():
            if not is_own:
                state = {name: value for name, value in state.items() if name not in names}
            elif any(name in state for name in names):
                state |= dict.fromkeys(names, tensor)
        gathered = {} if keep_vars else self._gathered(state)
        state |= gathered
        entries = {} if destination is None else destination
        for name, value in state.items():
            detaches = isinstance(value, torch.Tensor) and not keep_vars and name not in gathered
            entries[prefix + name] = value.detach() if detaches else value
        return entries

    def _gathered(self, state: dict[str, Any]) -> dict[str, Any]:
        """Collective. The modules' own hooks gather what this rank has only a part of."""
        partial = {name: id(value) for name, value in state.items() if _is_partial(value)}
        wholes: dict[int, Any] = {}
        for component in self._components if partial else ():
            if isinstance(component.owner, nn.Module):
                kept = component.owner.state_dict(keep_vars=True)
                wholes |= {id(kept[n]): v for n, v in component.owner.state_dict().items()}
        return {name: wholes[key] for name, key in partial.items() if key in wholes}

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> _IncompatibleKeys:
        """Local. Takes this rank's entries of the unsplit model's state, and ignores the others."""
        own = self.state_dict(keep_vars=True)
        missing = [name for name in own if name not in state_dict]
        wrong_shapes = [
            name
            for name, value in own.items()
            if isinstance(value, torch.Tensor)
            and name in state_dict
            and state_dict[name].shape != _slices.whole_shape(value)
        ]
        if assign or wrong_shapes or (strict and missing):
            raise _C.UsageError(
                "A pipeline loads its tensors in place, so it takes no assign."
                if assign
                else f"The state lacks {missing}, and has other shapes for {wrong_shapes}."
            )
        for name in own.keys() & state_dict.keys():
            path, layer = self._layer_of(name)
            inner, _, leaf = name[len(path) + 1 :].rpartition(".")
            if leaf == "_extra_state" and layer is not None:
                layer.get_submodule(inner).set_extra_state(state_dict[name])
            else:
                _slices.write_whole(own[name], state_dict[name].detach())
        return _IncompatibleKeys(missing, [])

    def _layer_of(self, name: str) -> tuple[str, nn.Module | None]:
        """The path and the module of this rank's layer that has the `state_dict` entry `name`."""
        for component in self._components:
            if isinstance(component.owner, nn.Module) and name.startswith(f"{component.path}."):
                return component.path, component.owner
        return "", None

    def _apply(self, fn: Any, recurse: bool = True) -> NoReturn:
        raise _C.UsageError(
            "A Pipeline cannot be moved or converted. Convert the model first, and pass a device."
        )

    def __getstate__(self) -> NoReturn:
        raise _C.UsageError("A Pipeline cannot be copied or pickled. Use isograd.save.")


def _is_partial(value: object) -> bool:
    return isinstance(value, torch.Tensor) and bool(
        _C.split_of(value) or _C.is_sharded_param(value)
    )


def _roots_of(model: object, components: Iterable[_splitting.Component]) -> dict[str, nn.Module]:
    """By path, the modules that hold all of the model that this rank has built."""
    if isinstance(model, nn.Module):
        return {"": model}
    return {each.path: each.owner for each in components if isinstance(each.owner, nn.Module)}


def _all_slots(model: object, components: Iterable[_splitting.Component]) -> list[Slot]:
    return _stage_memory.slots_in(_roots_of(model, components))


def _move(components: Iterable[_splitting.Component], device: torch.device) -> None:
    """Moves tensors in place, since `Module.to` would copy a tied buffer for each module."""
    for component in components:
        for tensor in component.own_tensors():
            tensor.data = tensor.data.to(device)
        if isinstance(component.owner, nn.Module):
            component.owner.to(device)


def _data_group(group: dist.ProcessGroup, topology: _C.PipelineTopology) -> dist.ProcessGroup:
    ranks = dist.get_process_group_ranks(group)
    key = tuple(ranks), topology.stages
    if _data_groups.get(key) not in dist.distributed_c10d._world.pg_map:
        own = ranks[topology.stage * topology.replicas :][: topology.replicas]
        made = dist.new_group(own, use_local_synchronization=True)
        assert isinstance(made, dist.ProcessGroup)
        _data_groups[key] = made
    return _data_groups[key]
