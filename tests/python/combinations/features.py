"""What a seed decides. All of it is plain data, drawn before any rank starts."""

import itertools
import math
import random
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from combinations import models

# A large eps keeps the adaptive optimizers from turning rounding into whole steps.
OPTIMIZERS = [
    ("SGD", {"lr": 0.05}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "nesterov": True, "weight_decay": 0.01}),
    ("SGD", {"lr": 0.05, "momentum": 0.8, "dampening": 0.3, "maximize": True}),
    ("Adam", {"lr": 0.01, "eps": 1e-3, "amsgrad": True, "weight_decay": 0.01}),
    ("AdamW", {"lr": 0.01, "eps": 1e-3}),
    ("AdamW", {"lr": 0.01, "eps": 1e-3, "fused": True}),
    ("RMSprop", {"lr": 0.003, "eps": 1e-3, "momentum": 0.5, "centered": True}),
    ("Adagrad", {"lr": 0.01, "eps": 1e-3, "lr_decay": 0.1, "initial_accumulator_value": 0.1}),
    ("Adadelta", {"eps": 1e-4}),
    ("Adamax", {"lr": 0.01, "eps": 1e-3, "foreach": True}),
    ("NAdam", {"lr": 0.01, "eps": 1e-3}),
    ("RAdam", {"lr": 0.01, "eps": 1e-3}),
    ("ASGD", {"lr": 0.05, "t0": 2}),
    ("Adafactor", {"lr": 0.01, "eps": (1e-4, 1e-3)}),
]
LAYERS = [
    *("linear", "mlp", "mlp", "norm", "batch norm", "experts", "skipped", "detached"),
    *("channels last", "odd shapes", "called twice", "no weights", "shared"),
]
# What a phase may add to data parallelism, or to a pipeline with whole gradients.
LAYOUTS = [
    *({"tensor"}, {"tensor"}, {"hybrid"}, {"sharded pipeline"}, {"sharded pipeline"}),
    *({"tensor", "hybrid"}, {"tensor", "pipeline"}, {"tensor", "sharded pipeline"}),
]
# What a step may do besides training.
EXTRAS = ("evaluate", "hold gradients", "wrap again", "roll back")


class Batch(NamedTuple):
    seed: int
    rows: int
    overflows: bool = False


class Fault(NamedTuple):
    """An exception that the model raises on one rank."""

    batch: int
    layer: int
    moment: str


@dataclass
class Step:
    number: int
    frozen: set[str]
    count_samples: bool = False
    no_sync: bool = False
    # How gradients are cleared: to "none" or to "zero" by the model, or by the "optimizer".
    clearing: str = "none"
    # The largest norm, and its order.
    clip: tuple[float, float] | None = None
    # Whether isograd.clip_grad_norm clips, and so also the parameters that no optimizer has.
    clips_model: bool = False
    style: str = "plain"
    extras: set[str] = field(default_factory=set)
    # Looking at the weights gathers them, which could hide a fault, so some steps do not.
    shows_weights: bool = True
    unscale: bool = False
    # For each replica, those that it accumulates.
    batches: list[list[Batch]] = field(default_factory=list)
    # For each attempt before the last, by position in the phase's grid of ranks.
    faults: list[dict[int, Fault]] = field(default_factory=list)
    # The replicas that have run out of batches, and take part through `Join`.
    joined: set[int] = field(default_factory=set)


@dataclass
class Phase:
    index: int
    # The size of the group that a wrapper or a pipeline gets. There is one for each tensor rank.
    ranks: int
    # ZeRO's stage.
    level: int
    tensor_ranks: int = 1
    # The plan of `tensor_parallel`.
    styles: dict[str, str] = field(default_factory=dict)
    # Whether torch's `parallelize_module` splits the model instead, in the same places.
    dtensors: bool = False
    # Whether a split model trains with neither a wrapper nor a pipeline.
    unwrapped: bool = False
    # For hybrid sharding: the size of `replicate_group`.
    copies: int | None = None
    # Whether the ranks of a tensor group, or of a hybrid's shard group, are not neighbours.
    strided: bool = False
    # Whether the job has one more rank, which is not in the group that trains.
    subgroup: bool = False
    # Whether torch.distributed starts on its own Gloo backend, in place of isograd.init.
    torch_backend: bool = False
    transport: str = "auto"
    exact: bool = False
    # None leaves the choice to isograd.
    overlap: bool | None = None
    chunk_bytes: int | None = None
    # Whether gradients and weights may lie in shared memory.
    pool: bool = True
    bucket_cap_mb: float = 25
    bucket_views: bool = True
    # Chooses the modules whose parameters level 3 shards.
    sharding_seed: int = 0
    # Whether the phase uses save_async, and asks should_stop and step_metrics after each step.
    is_long_run: bool = False
    # Whether isograd chooses those modules instead.
    auto_units: bool = False
    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    on_meta_device: bool = False
    # The other ranks build the model on the meta device.
    real_on_first_rank_only: bool = False
    # How a safetensors file gives the first weights: by "load", or as "from_pretrained" does.
    from_safetensors: str | None = None
    # How many rows the embedding has when it is wrapped, if it is resized afterwards.
    wrapped_with_words: int | None = None
    # The keywords of isograd.Pipeline, if the phase has one.
    pipeline: dict | None = None
    counts_tokens: bool = False
    # For `pipeline.shard`.
    keep_mb: float | None = None
    # Whether a fatal error follows the last step, after which one rank saves alone.
    ends_in_failure: bool = False
    steps: list[Step] = field(default_factory=list, repr=False)

    @property
    def replicas(self):
        return self.ranks // (self.pipeline["stages"] if self.pipeline else 1)

    @property
    def size(self):
        return self.ranks * self.tensor_ranks

    @property
    def head_style(self):
        return next((style for name, style in self.styles.items() if name.endswith("linear")), None)


@dataclass
class Plan:
    seed: int
    width: int
    words: int
    dtype: torch.dtype
    autocast: bool = False
    tied: bool = False
    sparse: bool = False
    scaler: bool = False
    # Whether the layers return an object of their own class, in place of a tuple.
    boxed: bool = False
    # Whether the head leaves a second loss in an attribute, and edits its bias through `.data`.
    side_loss: bool = False
    edits_itself: bool = False
    # Whether its phases may have one of `LAYOUTS`. It then has a layer with heads.
    composes: bool = False
    optimizer: str = "SGD"
    options: dict = field(default_factory=dict)
    # Each block's kind, and its activation checkpoint: None, "plain" or "reentrant".
    layers: list[tuple[str, str | None]] = field(default_factory=list)
    # By name, each parameter's group in the optimizer: 0, 1 or None.
    groups: dict[str, int | None] = field(default_factory=dict, repr=False)
    # The step that adds group 1 to the optimizer.
    second_group_at: int = 0
    phases: list[Phase] = field(default_factory=list, repr=False)

    @property
    def checkpoints(self):
        return {mode for _, mode in self.layers}

    def rounds_differently(self, phase):
        """Whether the ranks round to bfloat16 at other points than one process does."""
        has_16_bits = self.autocast or phase.param_dtype == torch.bfloat16
        return has_16_bits and bool(phase.pipeline or phase.styles)

    def steps(self):
        return [(phase, step) for phase in self.phases for step in phase.steps]


class Dice(random.Random):
    def chance(self, probability):
        return self.random() < probability


def draw_plan(seed):
    dice = Dice(seed)
    plan = Plan(
        seed,
        width=dice.choice([4, 17, 70]),
        words=dice.choice([7, 130, 701]),
        dtype=dice.choice([torch.float64, torch.float64, torch.float32]),
    )
    plan.autocast = plan.dtype == torch.float32 and dice.chance(0.5)
    plan.tied, plan.sparse, plan.scaler = dice.chance(0.4), dice.chance(0.1), dice.chance(0.15)
    plan.optimizer, plan.options = OPTIMIZERS[0] if plan.sparse else dice.choice(OPTIMIZERS)
    if not plan.sparse and Dice(f"{seed} own optimizer").chance(0.1):
        plan.optimizer, plan.options = "Counting", {"lr": 0.05}
    plan.layers = _draw_layers(dice)
    plan.side_loss = Dice(f"{seed} side loss").chance(0.3)
    plan.boxed = Dice(f"{seed} boxed").chance(0.4)

    # Only tensors of this size get into the pool.
    if Dice(f"{seed} large").chance(0.4):
        plan.layers = [("large mlp" if k == "mlp" else k, mode) for k, mode in plan.layers]

    own = Dice(f"{seed} layouts")
    plan.composes = own.chance(0.5)
    if plan.composes:
        plan.layers.insert(own.randint(1, len(plan.layers)), ("heads", own.choice(plan.layers)[1]))

    # The head's bias is always trained, so that every loss has a gradient.
    *names, head_bias = dict(models.build(plan).named_parameters())
    odds = dice.choice([[1, 0, 0], [6, 3, 0], [6, 3, 1]])
    plan.groups = {name: dice.choices([0, 1, None], odds)[0] for name in [*names, head_bias]}
    plan.groups[head_bias] = 0
    plan.second_group_at = dice.choice([0, 0, 1, 3])

    numbers, frozen = itertools.count(), set()
    for index in range(dice.randint(1, 3)):
        phase = _draw_phase(dice, plan, index)
        for _ in range(dice.randint(2, 5)):
            if dice.chance(0.25):
                share = dice.choice([0, 0.2, 0.6])
                frozen = {name for name in names if dice.chance(share)}
            phase.steps.append(_draw_step(dice, plan, phase, next(numbers), frozen))
        plan.phases.append(phase)
    for phase in plan.phases[:-1]:
        is_whole = not (phase.level or phase.pipeline or phase.styles)
        if is_whole and not (phase.subgroup or phase.torch_backend):
            phase.ends_in_failure = Dice(f"{seed} {phase.index} fatal error").chance(0.5)
    for phase in plan.phases:
        if not (phase.level or phase.pipeline or phase.styles):
            phase.wrapped_with_words = Dice(f"{seed} {phase.index} resize").choice([None, 2, 900])
    if not any(phase.pipeline for phase in plan.phases):
        plan.edits_itself = Dice(f"{seed} edits").chance(0.3)
    for phase, step in plan.steps():
        if not phase.pipeline:
            _draw_irregularities(Dice(f"{seed} {step.number} irregularities"), plan, phase, step)
        if Dice(f"{seed} {step.number} fork").chance(0.1):
            step.extras.add("fork")
        step.clips_model = bool(step.clip) and Dice(f"{seed} {step.number} clipping").chance(0.5)
    for phase in plan.phases:
        phase.is_long_run = Dice(f"{seed} {phase.index} long run").chance(0.5)
        phase.pool = Dice(f"{seed} {phase.index} pool").chance(0.85)
        phase.auto_units = phase.level == 3 and Dice(f"{seed} {phase.index} auto").chance(0.3)
        if not (phase.pipeline or phase.unwrapped):
            _draw_dtypes(Dice(f"{seed} {phase.index} dtypes"), plan, phase)
    # The reference cannot take over gradients that it does not see, so no state may keep them.
    if any(plan.rounds_differently(phase) and _hides_gradients(phase) for phase in plan.phases):
        plan.optimizer, plan.options = OPTIMIZERS[0]
    # A parameter from a file is contiguous, and a kernel's rounding depends on that.
    is_contiguous = dict(plan.layers).keys().isdisjoint(["channels last", "odd shapes"])
    ways = [None, "load"] + ["from_pretrained"] * (is_contiguous and not plan.phases[0].dtensors)
    if not (plan.phases[0].real_on_first_rank_only or plan.phases[0].wrapped_with_words):
        plan.phases[0].from_safetensors = Dice(f"{seed} safetensors").choice(ways)
    return plan


def _hides_gradients(phase):
    return phase.level >= 2 or phase.steps[-1].joined


def _draw_dtypes(dice, plan, phase):
    """No reduction has 16 bits, whose rounding would hide faults."""
    is_double = plan.dtype == torch.float64
    # A batch norm keeps its dtype, and one of float64 takes no other input.
    can_cast = not plan.autocast and not (is_double and "batch norm" in dict(plan.layers))
    if phase.level == 3 and can_cast and dice.chance(0.5):
        phase.param_dtype = torch.float32 if is_double else torch.bfloat16
        phase.reduce_dtype = dice.choice([None, torch.float64]) if is_double else torch.float32
    elif dice.chance(0.15):
        phase.reduce_dtype = torch.float32 if is_double else torch.float64


def _draw_irregularities(dice, plan, phase, step):
    for faults in step.faults:
        for rank, fault in faults.items():
            faults[rank] = fault._replace(moment="forward") if dice.chance(0.3) else fault
    if dice.chance(0.15):
        step.extras.add("load in place")
    if phase.level < 3 and dice.chance(0.15):
        step.extras.add("new memory")
    # A rank that has joined calls no module, so it would miss the edits. A hybrid refuses to join.
    if plan.edits_itself or phase.copies or phase.ranks == 1:
        return
    # The end of a join sets the gradients of the ranks that joined to None.
    if phase.level == 3 and step.clearing != "zero" and dice.chance(0.2):
        step.extras.add("uneven evaluation")
    if phase.level > 0 and step is phase.steps[-1] and dice.chance(0.4):
        step.joined = set(dice.sample(range(phase.ranks), dice.randint(1, phase.ranks - 1)))
        step.no_sync = True
        step.faults = []
        step.batches = [[] if r in step.joined else own for r, own in enumerate(step.batches)]


def _draw_layers(dice):
    modes = [None, *dice.choice([[], ["plain"], ["reentrant"], ["plain", "reentrant"]])]
    depth = dice.randint(2, 7)
    kinds = ["large mlp" if dice.chance(0.02) else dice.choice(LAYERS) for _ in range(depth)]
    layers = [(kind, dice.choice(modes)) for kind in kinds]
    # torch refuses a reentrant checkpoint whose result needs no gradient.
    detaching = ("detached", "shared") if kinds[0] == "detached" else ("detached",)
    return [(kind, "plain" if mode and kind in detaching else mode) for kind, mode in layers]


def _draw_phase(dice, plan, index):
    phase = Phase(index, ranks=dice.choice([2, 2, 3, 3, 4, 4, 5]), level=dice.randrange(4))
    phase.subgroup, phase.torch_backend = dice.chance(0.1), dice.chance(0.1)
    phase.transport, phase.exact = dice.choice(["auto", "auto", "gloo"]), dice.chance(0.2)
    overlap = dice.chance(0.5)
    # Gloo overlaps on any host.
    phase.overlap = overlap if phase.transport == "auto" else None
    phase.chunk_bytes = dice.choice([5000, 65536]) if dice.chance(0.2) else None
    phase.bucket_cap_mb = dice.choice([1e-5, 1e-3, 0.02, 0.1, 25])
    phase.bucket_views = dice.chance(0.7)
    phase.sharding_seed = dice.randrange(1 << 30)
    on_meta_device = dice.chance(0.3)
    own = Dice(f"{plan.seed} {index} layout")
    if plan.composes and own.chance(0.8):
        _draw_layout(own, plan, phase)
    elif dice.chance(0.3):
        _draw_pipeline(dice, phase, depth=len(plan.layers) + 2)
    # Only a model that has its values can be split.
    if phase.styles:
        return phase
    # A model on the meta device gets its values from the checkpoint.
    phase.on_meta_device = on_meta_device and phase.level == 3 and index > 0
    if phase.level >= 2 and not (phase.on_meta_device or phase.pipeline):
        phase.real_on_first_rank_only = Dice(f"{plan.seed} {index} real weights").chance(0.4)
    return phase


def _draw_layout(dice, plan, phase):
    # An optimizer that needs whole matrices is refused on split ones.
    can_split = plan.optimizer != "Adafactor"
    layout = dice.choice([each for each in LAYOUTS if can_split or "tensor" not in each])
    is_split, depth = "tensor" in layout, len(plan.layers) + 2
    phase.strided = dice.chance(0.3)
    if "hybrid" in layout:
        shapes = [(2, 2), (2, 2), (2, 1), (1, 2)] + [(2, 3), (3, 2)] * (not is_split)
        phase.copies, shards = dice.choice(shapes)
        phase.ranks, phase.level = phase.copies * shards, dice.choice([2, 3])
    elif "sharded pipeline" in layout:
        shapes = [(2, 2), (2, 2), (2, 1), (1, 2)] + [(2, 3), (3, 2)] * (not is_split)
        stages, replicas = dice.choice(shapes)
        phase.ranks = stages * replicas
        _draw_pipeline(dice, phase, depth, stages)
        phase.level = dice.choice([2, 3, 3])
    elif "pipeline" in layout:
        phase.ranks = dice.choice([2, 3, 4])
        _draw_pipeline(dice, phase, depth)
    elif dice.chance(0.25):
        phase.ranks, phase.level, phase.unwrapped = 1, 0, True
    else:
        phase.ranks = dice.choice([1, 2, 2, 2, 3])
    model = models.build(plan)
    if is_split:
        phase.tensor_ranks = dice.choice([2, 3]) if phase.ranks <= 2 else 2
        phase.dtensors = not phase.unwrapped and dice.chance(0.25)
        while not phase.styles:
            phase.styles = _draw_styles(dice, plan, model)
    if "sharded pipeline" in layout:
        megabytes = sum(parameter.nbytes for parameter in model.parameters()) / 2**20
        of_a_stage = megabytes / stages / phase.tensor_ranks
        phase.keep_mb = dice.choice([1024, of_a_stage / 2, 0])


def _draw_styles(dice, plan, model):
    by_rows = [("embedding_rowwise", head) for head in ("colwise", "colwise_gather_output")]
    # A tied head is split as its embedding is.
    ends = [*by_rows, by_rows[0], ("embedding_colwise", "rowwise_split_input"), (None, None)]
    if not plan.tied:
        ends += [("embedding_colwise", "colwise"), ("embedding_rowwise", None), (None, "colwise")]
    # A sparse embedding is refused, and the side loss reads the head's weight outside its call.
    ends = [(e, h) for e, h in ends if not (e and plan.sparse) and not (h and plan.side_loss)]
    styles = dict(zip(["0.table", f"{len(model) - 1}.linear"], dice.choice(ends), strict=True))
    for path, body in model.named_modules():
        if not isinstance(body, models.Body) or dice.chance(0.15):
            continue
        if body.kind in ("mlp", "large mlp", "heads"):
            styles |= {f"{path}.up": "colwise", f"{path}.down": "rowwise"}
            if body.kind == "heads":
                styles[f"{path}.norm"] = "replicated_with_grad_allreduce"
            continue
        for name, layer in body.named_modules(prefix=path):
            if isinstance(layer, torch.nn.Linear):
                styles[name] = dice.choice(["colwise_gather_output", "rowwise_split_input"])
    return {name: style for name, style in styles.items() if style}


def _draw_pipeline(dice, phase, depth, stages=None):
    divisors = [n for n in range(1, min(phase.ranks, depth) + 1) if phase.ranks % n == 0]
    stages = stages or dice.choice(divisors + divisors[1:] * 2)
    phase.level = dice.randrange(2)
    schedule = dice.choice(["1f1b", "gpipe"] + ["interleaved"] * (2 * stages <= depth))
    chunks = dice.randint(2, min(3, depth // stages)) if schedule == "interleaved" else 1
    cuts = [0, *sorted(dice.sample(range(1, depth), stages * chunks - 1)), depth]
    phase.pipeline = {
        "stages": stages,
        "microbatches": dice.randint(1, 6),
        "schedule": schedule,
        "chunks": chunks,
        "balance": [end - start for start, end in itertools.pairwise(cuts)],
        "recompute": dice.chance(0.3),
        "shared": dice.choice(["replicate", "transmit"]),
        "reduction": dice.choice(["mean", "sum"]),
    }
    phase.counts_tokens = dice.chance(0.5)


def _draw_step(dice, plan, phase, number, frozen):
    step = Step(number, frozen, count_samples=dice.chance(0.4), no_sync=dice.chance(0.6))
    if phase.unwrapped:
        step.count_samples = step.no_sync = False
    step.clearing = dice.choice(["none", "none", "zero", "optimizer"])
    step.clip = dice.choice([None, None, (0.05, 2.0), (100.0, 2.0), (0.01, math.inf), (0.5, 1.0)])
    if plan.sparse and phase.level == 0 and not phase.pipeline:
        step.clip = None  # torch cannot clip sparse gradients.
    # torch.autograd.grad cannot pass a reentrant checkpoint, and the penalty needs a whole bias.
    penalty = [] if "reentrant" in plan.checkpoints or phase.head_style else ["gradient penalty"]
    step.style = dice.choice(["plain"] * 5 + ["two forwards", *penalty])
    step.extras = {extra for extra in EXTRAS if dice.chance(0.1)}
    step.shows_weights = plan.dtype != torch.float64 or dice.chance(0.5)
    step.unscale = bool(step.clip) or dice.chance(0.5)

    def batch():
        seed, rows = dice.randrange(1 << 30), dice.choice([0, 1, 2, 3, 4, 5, 7])
        if phase.dtensors:
            rows = max(rows, 1)  # torch cannot split a linear layer whose input is empty.
        return Batch(seed, rows, overflows=plan.scaler and dice.chance(0.04))

    passes = dice.choice([1, 1, 2, 3])
    uneven = step.no_sync and phase.level < 3 and not phase.pipeline and dice.chance(0.3)
    for _ in range(phase.replicas):
        step.batches.append([batch() for _ in range(dice.randint(1, 3) if uneven else passes)])

    def fault():
        moments = ["backward", "backward", "recompute"] + ["forward"] * bool(phase.pipeline)
        where = dice.randrange(passes), dice.randint(1, len(plan.layers))
        return Fault(*where, dice.choice(moments))

    for _ in range(dice.choice([0, 0, 0, 1, 2])):
        ranks = dice.sample(range(phase.size), dice.choice([1, 1, 2]))
        step.faults.append({rank: fault() for rank in ranks})
    return step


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
