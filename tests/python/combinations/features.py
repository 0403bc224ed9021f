"""The names of the features that a plan may have."""

import math

import torch

from combinations.drawing import LAYERS


def _each(template, values, value_of):
    """A feature for each value."""
    return {template.format(v): lambda *args, v=v: value_of(*args) == v for v in values}


def _in_pipeline(keyword):
    return lambda phase: phase.pipeline and phase.pipeline[keyword]


def _layouts_of(phase):
    return {
        name
        for name, has in [
            ("tensor_parallel", phase.styles and not phase.dtensors),
            ("DTensors", phase.dtensors),
            ("hybrid", phase.copies and 1 < phase.copies < phase.ranks),
            ("sharded pipeline", phase.keep_mb is not None and 1 < phase.replicas < phase.ranks),
        ]
        if has
    }


def _is_composed(phase):
    return phase.styles or phase.copies or phase.keep_mb is not None


def _level_in(layout):
    return lambda phase: phase.level if layout in _layouts_of(phase) else None


def _kept(phase):
    if "sharded pipeline" not in _layouts_of(phase) or phase.level < 3:
        return None
    return {0: "nothing", 1024: "all"}.get(phase.keep_mb, "a part")


_OF_PLAN = {
    **_each("{}", [torch.float32, torch.float64], lambda plan: plan.dtype),
    # Sharding runs these three in different ways: fused, on slices, and on whole tensors.
    "fused optimizer": lambda plan: _sharded(plan) and plan.optimizer in ("SGD", "Adam", "AdamW"),
    "elementwise optimizer": lambda plan: (
        _sharded(plan) and plan.optimizer not in ("SGD", "Adam", "AdamW", "Adafactor", "Counting")
    ),
    "whole-tensor optimizer": lambda plan: _sharded(plan) and plan.optimizer == "Adafactor",
    **{
        f"layer: {kind}": lambda plan, kind=kind: kind in dict(plan.layers)
        for kind in [*LAYERS, "large mlp", "heads"]
    },
    "plain checkpoint": lambda plan: "plain" in plan.checkpoints,
    "reentrant checkpoint": lambda plan: "reentrant" in plan.checkpoints,
    "optimizer that writes to its groups": lambda plan: (
        _sharded(plan) and plan.optimizer == "Counting"
    ),
    "side loss out of units": lambda plan: plan.side_loss and _has_units(plan),
    "unit that edits itself": lambda plan: plan.edits_itself and _has_units(plan),
    "autocast": lambda plan: plan.autocast,
    "tied weights": lambda plan: plan.tied,
    "sparse gradients": lambda plan: plan.sparse,
    "loss scaler": lambda plan: plan.scaler,
    "objects between stages": lambda plan: (
        plan.boxed and any(phase.replicas < phase.ranks for phase in plan.phases)
    ),
    "objects out of units": lambda plan: plan.boxed and _has_units(plan),
    "uneven split": lambda plan: any(
        "embedding_rowwise" in phase.styles.values() and plan.words % phase.tensor_ranks
        for phase in plan.phases
    ),
    "tied weights that are split": lambda plan: (
        plan.tied and any(phase.head_style for phase in plan.phases)
    ),
    "tied weights in a sharded pipeline": lambda plan: (
        plan.tied and any("sharded pipeline" in _layouts_of(phase) for phase in plan.phases)
    ),
    "split under a loss scaler": lambda plan: (
        plan.scaler and any(phase.styles for phase in plan.phases)
    ),
    "split in 16 bits": lambda plan: any(
        phase.styles and plan.rounds_differently(phase) for phase in plan.phases
    ),
    "resumed with other tensor ranks": lambda plan: (
        len({phase.tensor_ranks for phase in plan.phases}) > 1
    ),
    "parameter in no group": lambda plan: None in plan.groups.values(),
    "group added later": lambda plan: (
        1 in plan.groups.values() and 0 < plan.second_group_at < len(plan.steps())
    ),
}
# Only a phase with none of `LAYOUTS` has these.
_OF_SIMPLE_PHASE = {
    **_each("{} ranks", [2, 3, 4, 5], lambda phase: phase.ranks),
    **_each("level {}", range(4), lambda phase: None if phase.pipeline else phase.level),
    **_each("pipeline at level {}", range(2), lambda phase: phase.pipeline and phase.level),
    **_each("join at level {}", [1, 2, 3], lambda phase: phase.steps[-1].joined and phase.level),
}
_OF_COMPOSED_PHASE = {
    **_each("tensor_parallel at level {}", [0, 3], _level_in("tensor_parallel")),
    **_each("hybrid at level {}", [2, 3], _level_in("hybrid")),
    **_each("sharded pipeline at level {}", [2, 3], _level_in("sharded pipeline")),
    **_each("stage keeps {}", ["all", "a part", "nothing"], _kept),
    **{
        f"style: {style}": lambda phase, style=style: (
            style in phase.styles.values() and not phase.dtensors
        )
        for style in (
            *("colwise", "rowwise", "colwise_gather_output", "rowwise_split_input"),
            *("embedding_rowwise", "embedding_colwise", "replicated_with_grad_allreduce"),
        )
    },
    "split cross-entropy": lambda phase: phase.head_style == "colwise",
    "split with no wrapper": lambda phase: phase.unwrapped,
    "DTensors": lambda phase: phase.dtensors,
    "split hybrid": lambda phase: phase.styles and "hybrid" in _layouts_of(phase),
    "split sharded pipeline": lambda phase: (
        phase.styles and "sharded pipeline" in _layouts_of(phase)
    ),
    "strided groups": lambda phase: phase.strided and phase.styles and phase.ranks > 1,
    **{
        f"{layout} {what}": lambda phase, layout=layout, has=has: (
            layout in _layouts_of(phase) and has(phase)
        )
        for layout in ("tensor_parallel", "hybrid", "sharded pipeline")
        for what, has in [
            ("clipped", lambda phase: any(s.clip and s.clip[0] < 1 for s in phase.steps)),
            ("aborted", lambda phase: any(step.faults for step in phase.steps)),
            ("saved in the background", lambda phase: phase.is_long_run),
        ]
    },
}
_OF_PHASE = {
    **_each("{} schedule", ["1f1b", "gpipe", "interleaved"], _in_pipeline("schedule")),
    **_each("shared={}", ["replicate", "transmit"], _in_pipeline("shared")),
    **_each("reduction={}", ["mean", "sum"], _in_pipeline("reduction")),
    "pipeline recomputes": _in_pipeline("recompute"),
    "pipeline counts tokens": lambda phase: phase.counts_tokens,
    "stages and replicas": lambda phase: 1 < phase.replicas < phase.ranks,
    "saved after a fatal error": lambda phase: phase.ends_in_failure,
    "resumed": lambda phase: phase.index > 0,
    "subgroup": lambda phase: phase.subgroup,
    "torch's backend": lambda phase: phase.torch_backend,
    "gloo": lambda phase: phase.transport == "gloo",
    "exact gloo": lambda phase: phase.transport == "gloo" and phase.exact,
    "shared memory with overlap": lambda phase: phase.overlap is True,
    "shared memory without overlap": lambda phase: phase.overlap is False,
    "small chunks": lambda phase: phase.transport == "auto" and phase.chunk_bytes,
    "no pool": lambda phase: not phase.pool,
    "small buckets": lambda phase: phase.bucket_cap_mb <= 1e-3,
    "default buckets": lambda phase: phase.bucket_cap_mb == 25,
    "gradients outside buckets": lambda phase: (
        not phase.bucket_views and phase.level < 2 and not phase.pipeline
    ),
    **_each(
        "long run at level {}", range(4), lambda phase: phase.level if phase.is_long_run else -1
    ),
    "long run in a pipeline": lambda phase: phase.is_long_run and phase.pipeline,
    "auto units": lambda phase: phase.auto_units,
    **_each("param_dtype={}", [torch.bfloat16, torch.float32], lambda phase: phase.param_dtype),
    "reduce_dtype of whole gradients": lambda phase: phase.reduce_dtype and phase.level < 2,
    "reduce_dtype of sharded gradients": lambda phase: phase.reduce_dtype and phase.level >= 2,
    "model clipped with whole gradients": lambda phase: (
        _clips_model(phase) and phase.level < 2 and not phase.pipeline
    ),
    "model clipped with sharded gradients": lambda phase: _clips_model(phase) and phase.level >= 2,
    "model clipped as a pipeline": lambda phase: _clips_model(phase) and phase.pipeline,
    "resized after wrapping": lambda phase: phase.wrapped_with_words,
    **_each("safetensors by {}", ["load", "from_pretrained"], lambda phase: phase.from_safetensors),
    "meta device": lambda phase: phase.on_meta_device,
    "real weights on the first rank only": lambda phase: phase.real_on_first_rank_only,
}
_OF_STEP = {
    **_each("cleared: {}", ["none", "zero", "optimizer"], lambda step: step.clearing),
    **_each("{}-norm clipping", [1, 2, math.inf], lambda step: step.clip and step.clip[1]),
    "evaluate": lambda step: "evaluate" in step.extras,
    "hold gradients": lambda step: "hold gradients" in step.extras,
    "fork": lambda step: "fork" in step.extras,
    "roll back": lambda step: "roll back" in step.extras,
    "frozen parameters": lambda step: step.frozen,
    "accumulation": lambda step: len(step.batches[0]) > 1,
    "empty batch": lambda step: any(b.rows == 0 for own in step.batches for b in own),
    "overflow": lambda step: any(b.overflows and b.rows for own in step.batches for b in own),
}
# A pipeline ignores these.
_OF_DATA_PARALLEL_STEP = {
    **_each("{}", ["two forwards", "gradient penalty"], lambda step: step.style),
    **{
        extra: lambda step, extra=extra: extra in step.extras
        for extra in ("wrap again", "load in place", "new memory", "uneven evaluation")
    },
    "exception in forward": lambda step: any(
        fault.moment == "forward" for faults in step.faults for fault in faults.values()
    ),
    "count_samples": lambda step: step.count_samples,
    "no_sync": lambda step: step.no_sync and len(step.batches[0]) > 1,
    "unequal numbers of passes": lambda step: len({len(own) for own in step.batches if own}) > 1,
}
FEATURES = {*_OF_PLAN, *_OF_SIMPLE_PHASE, *_OF_COMPOSED_PHASE, *_OF_PHASE}
FEATURES |= {*_OF_STEP, *_OF_DATA_PARALLEL_STEP}


def _sharded(plan):
    return any(phase.level > 0 for phase in plan.phases)


def _clips_model(phase):
    return any(step.clips_model for step in phase.steps)


def _has_units(plan):
    return any(phase.level == 3 for phase in plan.phases)


def features_of(plan):
    """The names in `FEATURES` that the plan has."""
    steps = plan.steps()
    subjects = [
        (_OF_PLAN, [plan]),
        (_OF_SIMPLE_PHASE, [phase for phase in plan.phases if not _is_composed(phase)]),
        (_OF_COMPOSED_PHASE, plan.phases),
        (_OF_PHASE, plan.phases),
        (_OF_STEP, [step for _, step in steps]),
        (_OF_DATA_PARALLEL_STEP, [step for phase, step in steps if not phase.pipeline]),
    ]
    return {name for tests, each in subjects for name, has in tests.items() if any(map(has, each))}
