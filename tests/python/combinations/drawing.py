"""How a seed draws its plan."""

import itertools
import math
import random

import torch

from combinations import models
from combinations.plan import Batch, Fault, Phase, Plan, Step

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
    if plan.optimizer == "Adagrad" and torch.__version__ < "2.14":
        # In older releases it cannot step a group that was added later.
        plan.second_group_at = -1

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
