"""Tensor parallelism: each rank of a group has a slice of a model's large layers."""

from collections.abc import Mapping
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._compile import _disable_dynamo

from isograd import _C, _pretrained, _split_modules
from isograd._groups import GroupLike, comm_of, group_or_default
from isograd._slices import Division, Slices
from isograd._split_modules import Split
from isograd._stored import StoredParameter
from isograd._tensor_plan import SPLITS, Plan, Style, head_counts, head_size, read_plan

_Model = TypeVar("_Model", bound=nn.Module)
_REDUCTIONS = ("none", "mean", "sum")


def tensor_parallel(
    model: _Model, plan: Mapping[str, str] | None = None, process_group: GroupLike | None = None
) -> _Model:
    """Collective. Splits layers of `model` among the group's ranks, in place, and returns it.

    `plan` maps patterns of module names to the styles of transformers, as in
    `{"layers.*.up": "colwise", "layers.*.down": "rowwise"}`. By default it is the model's
    `tp_plan`. Call this before making the optimizer or a wrapper.

    All ranks get rank 0's weights and random state, and must then compute the same batches. The
    model's `state_dict` becomes collective, and keeps the shapes of the unsplit model.
    """
    if not isinstance(model, nn.Module):
        raise _C.UsageError(f"tensor_parallel takes a module, but got a {type(model).__name__}.")
    group = _C.TensorGroup(comm_of(process_group))
    ranks = frozenset(dist.get_process_group_ranks(group_or_default(process_group)))
    made: list[_Splitter] = []
    group.all_or_none("split the model", lambda: made.append(_Splitter(model, plan, group, ranks)))
    made[0].start_alike()
    group.all_or_none("take its slices", made[0].apply)
    return model


@_disable_dynamo
def vocab_parallel_cross_entropy(
    logits: Tensor,
    target: Tensor,
    process_group: GroupLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Collective. The cross-entropy of logits from a head with the style "colwise".

    The last dimension of `logits` is this rank's range of the vocabulary, and `target` has the
    other dimensions. The logits are never gathered. The result has at least 32 bits.
    """
    if reduction not in _REDUCTIONS:
        raise _C.UsageError(f"reduction is {reduction!r}, but must be one of {_REDUCTIONS}.")
    options = ignore_index, _REDUCTIONS.index(reduction), float(label_smoothing)
    return _C.vocab_parallel_cross_entropy(logits, target, comm_of(process_group), *options)


class _Splitter:
    """Construction makes all checks, so a model that is refused stays as it was."""

    def __init__(
        self,
        model: nn.Module,
        patterns: Mapping[str, str] | None,
        group: _C.TensorGroup,
        ranks: frozenset[int],
    ) -> None:
        self._model, self._group = model, group
        self._names = {parameter: name for name, parameter in model.named_parameters()}
        self._check_tensors()
        self._plan: Plan = read_plan(model, patterns)
        self._splits: dict[Tensor, Split] = {}
        for parameter, dim in self._plan.dims.items():
            if type(parameter) not in (nn.Parameter, StoredParameter):
                raise _C.UsageError(
                    f"{self._names[parameter]} is a {type(parameter).__name__}, which cannot be "
                    "split. Leave its module out of the plan."
                )
            layer = _C.SplitLayer(group, self._names[parameter], parameter.shape[dim])
            self._splits[parameter] = Split(layer, dim, ranks=ranks)
        self._layers: dict[nn.Module, Split] = {}
        self._hooks: dict[nn.Module, _split_modules.SharedRotaryKey] = {}
        for module, style in self._plan.styles.items():
            if style in SPLITS:
                dim = SPLITS[style][1]
                features = module.get_parameter("weight").shape[dim]
                layer = _C.SplitLayer(group, self._plan.paths[module], features)
                self._layers[module] = Split(layer, dim, style)
            elif style is Style.LATENT_ATTENTION:
                self._hooks[module] = self._rotary_key_of(self._plan.paths[module])
        self._attention = list(self._plan.attention_modules())
        self._check_heads()

    def _check_tensors(self) -> None:
        for name, tensor in (*self._model.named_parameters(), *self._model.named_buffers()):
            if _C.split_of(tensor) or hasattr(tensor, "device_mesh"):
                raise _C.UsageError(f"{name} is split already. Split a model once.")
            if _C.is_managed(tensor):
                raise _C.UsageError(
                    f"A wrapper, a pipeline or a ShardedOptimizer has {name} already. Call "
                    "tensor_parallel first."
                )
            if tensor.is_meta and not isinstance(tensor, StoredParameter):
                raise _C.UsageError(
                    f"{name} is on the meta device, and an initialiser would not give a slice the "
                    "values of the unsplit model. Build the model on the CPU, or with isograd's "
                    "huggingface.from_pretrained."
                )

    def _rotary_key_of(self, path: str) -> _split_modules.SharedRotaryKey:
        parent = self._model.get_submodule(path.rpartition(".")[0])
        width = getattr(parent, "qk_rope_head_dim", None)
        if not isinstance(width, int):
            raise _C.UsageError(f"{path} has the style mla_kv_a_proj, but no qk_rope_head_dim.")
        return _split_modules.SharedRotaryKey(_C.SplitLayer(self._group, path, None), width)

    def _check_heads(self) -> None:
        for attention, projections in self._attention:
            size = head_size(attention)
            for layer in (self._layers[each].layer for each in projections):
                if size is not None and layer.features % size == 0:
                    layer.check_heads(layer.features // size)
            name = self._plan.paths[attention] or "The model"
            for count in head_counts(attention).values():
                _C.SplitLayer(self._group, name, None).check_heads(count)

    def start_alike(self) -> None:
        """Collective."""
        tensors = dict((*self._model.named_parameters(), *self._model.named_buffers()))
        lines = [f"{name} as {each.dtype} {list(each.shape)}" for name, each in tensors.items()]
        lines += [f"{self._plan.paths[m]} as {s.value}" for m, s in self._plan.styles.items()]
        lines += [
            f"{name} from a file with the checksum {checksum:x}"
            for name, checksum in sorted(_pretrained.checksums_of(self._model))
        ]
        real = [each for each in tensors.values() if not each.is_meta]
        device = next((each.device for each in real if not each.is_cpu), torch.device("cpu"))
        self._group.start_alike(lines, real, device)

    def apply(self) -> None:
        for parameter, split in self._splits.items():
            _keep_slice(parameter, split)
        _pretrained.fill(self._model, torch.device("cpu"))
        for module in self._plan.paths:
            own = module._parameters.items()
            divisions: dict[str, Division] = {
                n: self._splits[p] for n, p in own if p in self._splits
            }
            if isinstance(module, nn.TransformerEncoderLayer):
                # Its fused kernel would read the slices directly. Any hook turns that off.
                module.register_forward_pre_hook(lambda *arguments: None)
            if divisions:
                Slices.attach(module, divisions)
        for module, split in self._layers.items():
            _split_modules.convert(module, split)
        for module, hook in self._hooks.items():
            module.register_forward_hook(hook, prepend=True)
        for attention, _ in self._attention:
            for name, count in head_counts(attention).items():
                setattr(attention, name, count // self._group.size)
        self._hook_gradients()
        start = _split_modules.ModelStart(self._group)
        self._model.register_forward_pre_hook(start, with_kwargs=True)
        self._model.register_forward_hook(start.after_forward, always_call=True)

    def _hook_gradients(self) -> None:
        styles = self._plan.styles.items()
        partial = [module for module, style in styles if style is Style.PARTIAL_GRADIENTS]
        for module in dict.fromkeys(part for each in partial for part in each.modules()):
            if module._parameters:
                layer = _C.SplitLayer(self._group, self._plan.paths[module], None)
                hooks = _split_modules.PartialGradients(layer)
                module.register_forward_pre_hook(hooks.begin)
                module.register_forward_hook(hooks.end, prepend=True, always_call=True)
        for parameter, name in self._names.items() if self._group.size > 1 else ():
            if parameter.is_floating_point():
                check = _C.WeightCheck(self._group, name, parameter in self._splits)
                _split_modules.watch_gradient(parameter, check)


def _keep_slice(parameter: Tensor, split: Split) -> None:
    source = parameter.unchanged_source() if isinstance(parameter, StoredParameter) else None
    if source is None:
        gradient, parameter.grad = parameter.grad, None
        parameter.data = split.slice(parameter)
        parameter.grad = None if gradient is None else split.slice(gradient)
    elif split.dim == 0:
        first, count = split.layer.own
        row = source.shape[1:]
        parameter.data = source.read_range(first * row.numel(), count * row.numel()).view(-1, *row)
    else:
        # The slice has a piece of every row, so one tensor at a time is read whole.
        parameter.data = split.slice(source.read_range(0, parameter.numel()).view(source.shape))
