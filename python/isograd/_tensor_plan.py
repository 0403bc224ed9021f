"""Reads a plan for tensor parallelism: which modules and parameters of a model get which style."""

import enum
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from torch import nn

from isograd import _C
from isograd._blocks import is_called


class Style(enum.Enum):
    """By the names that transformers gives them."""

    COLUMNS = "colwise"
    COLUMNS_GATHERED = "colwise_gather_output"
    ROWS = "rowwise"
    ROWS_OF_WHOLE_INPUT = "rowwise_split_input"
    EMBEDDING_ROWS = "embedding_rowwise"
    EMBEDDING_COLUMNS = "embedding_colwise"
    PARTIAL_GRADIENTS = "replicated_with_grad_allreduce"
    LATENT_ATTENTION = "mla_kv_a_proj"
    REPLICATED = "replicate"


_STYLES = {style.value: style for style in Style} | {
    "colwise_rep": Style.COLUMNS_GATHERED,
    "rowwise_rep": Style.ROWS_OF_WHOLE_INPUT,
    # It asks for plain tensors, which all modules have here.
    "local_params": Style.REPLICATED,
}
#: For the styles that split a module: its class, and the dimension of its weight.
SPLITS: dict[Style, tuple[type[nn.Module], int]] = {
    Style.COLUMNS: (nn.Linear, 0),
    Style.ROWS: (nn.Linear, 1),
    Style.COLUMNS_GATHERED: (nn.Linear, 0),
    Style.ROWS_OF_WHOLE_INPUT: (nn.Linear, 1),
    Style.EMBEDDING_ROWS: (nn.Embedding, 0),
    Style.EMBEDDING_COLUMNS: (nn.Embedding, 1),
}

#: The children in which `torch.compile` and `checkpoint_wrapper` keep a module.
_WRAPPED = {"_orig_mod", "_checkpoint_wrapped_module"}
_HEAD_SIZES = ("head_dim", "head_size", "attention_head_size")
_HEAD_COUNTS = re.compile(r"(num_|n_?)?(attention_|key_value_|kv_|query_|q_)?heads|n_?(kv_)?head")
_PROJECTION = re.compile(r"(^|_)w?(q|k|v|kv|qkv|query|key|value|attn)(_|$)")


@dataclass
class Plan:
    """What `tensor_parallel` does to one model."""

    paths: dict[nn.Module, str]
    styles: dict[nn.Module, Style] = field(default_factory=dict)
    #: The dimension along which each split parameter is split.
    dims: dict[nn.Parameter, int] = field(default_factory=dict)

    def attention_modules(self) -> Iterator[tuple[nn.Module, list[nn.Module]]]:
        """The modules that will see only some of their heads, each with its split projections."""
        for parent in self.paths:
            linear = {n: each for n, each in parent.named_children() if isinstance(each, nn.Linear)}
            styles = {name: self.styles.get(each) for name, each in linear.items()}
            columns = [name for name, style in styles.items() if style is Style.COLUMNS]
            local = (Style.COLUMNS, Style.ROWS)
            # Whatever the projections are called, they are split if all linear layers are.
            all_are_split = bool(columns) and all(style in local for style in styles.values())
            is_named = any(map(_PROJECTION.search, columns))
            if all_are_split and not is_named:
                self._check_no_other_attention(parent)
            if all_are_split or is_named:
                yield parent, [linear[name] for name, style in styles.items() if style in local]

    def _check_no_other_attention(self, parent: nn.Module) -> None:
        counts = head_counts(parent)
        for name, parameter in parent.named_parameters() if counts else ():
            if parameter.dim() > 1 and parameter not in self.dims:
                raise _C.UsageError(
                    f"{self.paths[parent] or 'The model'} has {next(iter(counts))}, split layers "
                    f"and the whole matrix {name}, so isograd cannot tell whether its heads are "
                    "split. Put the split layers into a module of their own."
                )


def head_counts(attention: nn.Module) -> dict[str, int]:
    attributes = vars(attention).items()
    return {n: count for n, count in attributes if type(count) is int and _HEAD_COUNTS.fullmatch(n)}


def head_size(attention: nn.Module) -> int | None:
    sizes = (vars(attention).get(name) for name in _HEAD_SIZES)
    return next((size for size in sizes if isinstance(size, int) and size > 0), None)


def read_plan(model: nn.Module, patterns: Mapping[str, str] | None) -> Plan:
    """Local. Changes nothing, and raises a `UsageError` for what cannot be split as asked."""
    own = getattr(model, "tp_plan", None) or {}
    if patterns is None and not own:
        raise _C.UsageError(
            f"A {type(model).__name__} has no tp_plan. Give tensor_parallel a plan, such as "
            '{"layers.*.up": "colwise", "layers.*.down": "rowwise"}.'
        )
    patterns = own if patterns is None else patterns
    if not isinstance(patterns, Mapping) or not all(isinstance(each, str) for each in patterns):
        raise _C.UsageError(f"A plan maps patterns of names to styles, but this is {patterns!r}.")

    plan = Plan({module: path for path, module in model.named_modules()})
    named = model.named_modules(remove_duplicate=False)
    modules = [(path, each) for path, each in named if _WRAPPED.isdisjoint(each._modules)]
    parameters = list(model.named_parameters(remove_duplicate=False))
    for pattern, name in patterns.items():
        found = [module for path, module in modules if _matches(path, pattern)]
        bare = [parameter for path, parameter in parameters if _matches(path, pattern)]
        # A model's own plan also covers the layers that only other configurations have.
        if not found and not bare and pattern not in own:
            raise _C.UsageError(
                f"The plan's '{pattern}' matches nothing in the model. Use the names of "
                "named_modules(), with * for one part of a name."
            )
        if found or bare:
            style = _style_named(name, pattern)
            plan.styles |= dict.fromkeys(found, style)
            plan.dims |= {each: _dim_of_bare(each, style, pattern) for each in bare}
    _keep_sparse_activations_whole(plan)
    for module, style in plan.styles.items():
        _add_module(plan, module, style)
    _follow_ties(plan)
    _check_partial_gradients(plan, model)
    if patterns is own and not plan.dims:
        raise _C.UsageError(
            f"The tp_plan of this {type(model).__name__} splits none of its layers. Give "
            "tensor_parallel the model itself, without a wrapper or adapters such as PEFT's."
        )
    return plan


def _matches(path: str, pattern: str) -> bool:
    names, globs = ([n for n in each.split(".") if n not in _WRAPPED] for each in (path, pattern))
    return len(names) == len(globs) and all(map(fnmatchcase, names, globs))


def _style_named(name: object, pattern: str) -> Style:
    if not isinstance(name, str) or name not in _STYLES:
        raise _C.UsageError(
            f"The plan gives '{pattern}' the style {name!r}, which isograd does not have. It has "
            f"{', '.join(style.value for style in Style)}."
        )
    return _STYLES[name]


def _dim_of_bare(parameter: nn.Parameter, style: Style, pattern: str) -> int:
    """For a parameter that the plan names by itself, such as one with an entry for each head."""
    if style is not Style.COLUMNS or parameter.dim() != 1:
        raise _C.UsageError(
            f"The plan's '{pattern}' is a parameter, which can only be a vector with the style "
            "colwise. Name its module instead."
        )
    return 0


def _keep_sparse_activations_whole(plan: Plan) -> None:
    """Gemma 3n's plan splits activations whose cut-off comes from statistics of all features."""
    whole = {Style.COLUMNS: Style.COLUMNS_GATHERED, Style.ROWS: Style.ROWS_OF_WHOLE_INPUT}
    for module in plan.paths:
        for child in module.children() if vars(module).get("activation_sparsity") else ():
            if (style := plan.styles.get(child)) in whole:
                plan.styles[child] = whole[style]


def _add_module(plan: Plan, module: nn.Module, style: Style) -> None:
    if style not in SPLITS:
        return
    kind, dim = SPLITS[style]
    path = plan.paths[module] or "The model"
    if not isinstance(module, kind) or not _runs_forward_of(kind, module):
        raise _C.UsageError(
            f"{path} is a {type(module).__name__}, but the style {style.value} needs an "
            f"nn.{kind.__name__} that computes with that class's forward. Leave it out of the plan."
        )
    if isinstance(module, nn.Embedding) and (
        module.max_norm is not None or module.scale_grad_by_freq or module.sparse
    ):
        raise _C.UsageError(
            f"{path} has max_norm, scale_grad_by_freq or sparse, so it cannot be split. Leave it "
            "out of the plan."
        )
    if module._parameters.get("weight") is None:
        raise _C.UsageError(f"The weight of {path} is computed, so it cannot be split.")
    for name in ("weight", "bias") if dim == 0 else ("weight",):
        parameter = module._parameters.get(name)
        if parameter is not None and plan.dims.setdefault(parameter, dim) != dim:
            raise _C.UsageError(
                f"The {name} of {path} is tied to one that the plan splits along another "
                "dimension. Split both alike, or neither."
            )


def _check_partial_gradients(plan: Plan, model: nn.Module) -> None:
    """A sum of gradients that are not partial would multiply them by the ranks."""
    for module, style in plan.styles.items():
        if style not in (Style.PARTIAL_GRADIENTS, Style.LATENT_ATTENTION):
            continue
        path = plan.paths[module].rpartition(".")[0]
        while path and not is_called(model.get_submodule(path)):
            path = path.rpartition(".")[0]
        if Style.COLUMNS not in map(plan.styles.get, model.get_submodule(path).modules()):
            raise _C.UsageError(
                f"{plan.paths[module]} has the style {style.value}, but no layer beside it has "
                "colwise, so its gradients are whole. Leave it out of the plan."
            )


def _runs_forward_of(kind: type[nn.Module], module: nn.Module) -> bool:
    """A subclass may have a `forward` of its own around that of `kind`."""
    overrides = (vars(each).get("forward") for each in type(module).__mro__ if each is not kind)
    own = [each for each in overrides if each not in (None, nn.Module.forward)]
    return "forward" not in vars(module) and all("super" in each.__code__.co_names for each in own)


def _follow_ties(plan: Plan) -> None:
    """Splits the layers that share a split weight, so that their input and output stay whole."""
    holders = defaultdict(list)
    for module in plan.paths:
        if isinstance(module, nn.Linear | nn.Embedding):
            holders[module._parameters.get("weight")].append(module)
    for weight, dim in list(plan.dims.items()):
        for module in holders.get(weight, ()):
            if plan.styles.get(module) in SPLITS:
                continue
            if module in plan.styles:
                raise _C.UsageError(
                    f"The plan keeps {plan.paths[module]} whole, but splits a layer that is tied "
                    "to it. Split both, or neither."
                )
            kind = nn.Linear if isinstance(module, nn.Linear) else nn.Embedding
            # The last of these is the style whose input and output are whole.
            *_, style = (style for style, split in SPLITS.items() if split == (kind, dim))
            plan.styles[module] = style
            _add_module(plan, module, style)
