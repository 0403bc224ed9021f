"""What each suite measures, which contenders it compares, and the project's targets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Ratio:
    """One contender's time divided by another's."""

    numerator: str
    denominator: str

    def __str__(self) -> str:
        return f"{self.numerator} ÷ {self.denominator}"


@dataclass(frozen=True)
class Target:
    """A bound on a ratio's geometric mean over `cases`, or on the ratio in each one of them."""

    ratio: Ratio
    relation: Literal["at least", "at most"]
    bound: float
    cases: Sequence[str]
    each: bool = False


@dataclass(frozen=True)
class Suite:
    title: str
    program: str
    """A built program, or a script in bench/python."""
    turn_milliseconds: int
    case_heading: str
    cases: Mapping[str, str]
    """The label of each case, by the name that the program knows."""
    ratios: Sequence[Ratio]
    targets: Sequence[Target]
    on_two_hosts: bool = False
    needs_deepspeed: bool = False
    starts_its_jobs: bool = False
    """If so, it runs once, in a network namespace of its own, with torchft on its path."""
    threads_per_rank: int = 1
    binds_ranks: bool = True
    """Whether each rank keeps to one core."""
    default_malloc: bool = False


_KIB, _MIB = 2**10, 2**20
_SIZES = {
    str(size): f"{size // _KIB} KiB" if size < _MIB else f"{size // _MIB} MiB"
    for size in (_KIB * 4**power for power in range(9))
}
_FROM_1_MIB = [size for size in _SIZES if int(size) >= _MIB]
WORKLOADS = ("tiny", "deep", "gpt", "wide")
PRETRAINED = "HuggingFaceTB/SmolLM2-135M"

_OVER_GLOO = Ratio("Gloo", "isograd")
_OVER_MPI = Ratio("Open MPI", "isograd")
_BUCKETS_OVER_MPI = Ratio("Open MPI", "isograd buckets")
_STEP_COST = Ratio("isograd", "alone")
_OVER_TORCH = Ratio("torch DDP", "isograd")
_FSDP2_OVER_ISOGRAD = Ratio("FSDP2", "isograd")

_GLOO_TARGETS = [
    Target(_OVER_GLOO, "at least", 10, [str(_KIB)]),
    Target(_OVER_GLOO, "at least", 5, [str(_MIB)]),
    Target(_OVER_GLOO, "at least", 2.5, [str(64 * _MIB)]),
]
_STEP_TARGET = Target(_STEP_COST, "at most", 1.08, WORKLOADS)
_SHARDED_COSTS = [Ratio("level 1", "alone"), Ratio("level 2", "alone")]
_SHARDED_TARGET = Target(Ratio("level 2", "alone"), "at most", 0.95, WORKLOADS)
_LEVEL_3_COST = Ratio("level 3", "alone")
_OVER_FSDP2 = Ratio("FSDP2", "level 3")
_CHECKS_COST = Ratio("checked", "unchecked")
#: These cases count the bytes between the hosts in a step, in place of its seconds.
_BYTES = [f"{workload} bytes" for workload in WORKLOADS]
_OVER_DTENSOR = Ratio("DTensor", "isograd")
_HYBRIDS = [Ratio(f"hybrid level {level}", "model") for level in (2, 3)]
_HYBRID_CASES = {
    phase: {f"{workload} {phase} bytes": f"{workload}, {phase}" for workload in ("gpt", "wide")}
    for phase in ("forward", "step")
}
_ELASTIC_COST = Ratio("ElasticTrainer", "without")
#: The limit is half a second.
_OVER_OUR_RECOVERY = [Ratio(name, "isograd") for name in ("limit", "torchft", "torchrun")]
_OVER_TORCH_RPC = Ratio("torch", "isograd")
_STALL = Ratio("save_async", "save")
_STALL_OVER_TORCH = Ratio("save_async", "dcp.async_save")
SAVES = {
    f"{sharder} {megabytes}": f"{label}, {megabytes} MB"
    for sharder, label in (("level_3", "Level 3"), ("unsharded", "Unsharded"))
    for megabytes in (80, 800)
}
_OVER_DEEPSPEED = [Ratio(f"DeepSpeed{way}", f"isograd{way}") for way in (", bare", ", wrapped")]
_LEVELS = Suite(
    title="Each level",
    program="levels.py",
    turn_milliseconds=100,
    case_heading="Workload",
    cases={workload: workload for workload in (*WORKLOADS, "conv")},
    ratios=[Ratio(name, "alone") for name in ("in lockstep", "unsharded", "level 2", "level 3")],
    targets=[],
)

SUITES = {
    "all-reduce": Suite(
        title="All-reduce of float32",
        program="bench_all_reduce",
        turn_milliseconds=25,
        case_heading="Size",
        cases=_SIZES,
        ratios=[_OVER_GLOO, _OVER_MPI, _BUCKETS_OVER_MPI],
        targets=[
            *_GLOO_TARGETS,
            Target(_OVER_MPI, "at least", 1, list(_SIZES)),
            Target(_BUCKETS_OVER_MPI, "at least", 3, _FROM_1_MIB, each=True),
        ],
    ),
    "step": Suite(
        title="Training step",
        program="bench_step",
        turn_milliseconds=150,
        case_heading="Workload",
        cases={workload: workload for workload in WORKLOADS},
        ratios=[_STEP_COST, Ratio("c10d::Reducer", "alone"), Ratio("c10d::Reducer", "isograd")],
        targets=[_STEP_TARGET],
    ),
    "python-all-reduce": Suite(
        title="All-reduce of float32 through torch.distributed",
        program="all_reduce.py",
        turn_milliseconds=25,
        case_heading="Size",
        cases=_SIZES,
        ratios=[_OVER_GLOO],
        targets=_GLOO_TARGETS,
    ),
    "python-step": Suite(
        title="Training step in Python",
        program="step.py",
        turn_milliseconds=100,
        case_heading="Workload",
        cases={workload: workload for workload in WORKLOADS},
        ratios=[_STEP_COST, Ratio("torch DDP", "alone"), _OVER_TORCH],
        targets=[_STEP_TARGET, Target(_OVER_TORCH, "at least", 1, WORKLOADS, each=True)],
    ),
    "sharded-step": Suite(
        title="Sharded training step",
        program="bench_sharded_step",
        turn_milliseconds=150,
        case_heading="Workload",
        cases={workload: workload for workload in WORKLOADS},
        ratios=[Ratio("no update", "alone"), Ratio("unsharded", "alone"), *_SHARDED_COSTS],
        targets=[replace(_SHARDED_TARGET, bound=1)],
    ),
    "python-sharded-step": Suite(
        title="Sharded training step in Python",
        program="sharded_step.py",
        turn_milliseconds=100,
        case_heading="Workload",
        cases={workload: workload for workload in WORKLOADS},
        ratios=[
            *_SHARDED_COSTS,
            *(Ratio(name, "alone") for name in ("ZeRO", "FairScale", "level 3")),
            _OVER_FSDP2,
        ],
        targets=[
            _SHARDED_TARGET,
            Target(_LEVEL_3_COST, "at most", 1.1, WORKLOADS),
            Target(_OVER_FSDP2, "at least", 2, WORKLOADS),
        ],
    ),
    "levels": _LEVELS,
    "levels-default-malloc": replace(
        _LEVELS, title="Each level, with malloc's defaults", default_malloc=True
    ),
    "levels-two-threads": replace(
        _LEVELS,
        title="Each level, with two threads per rank",
        threads_per_rank=2,
        binds_ranks=False,
    ),
    "ranks-or-threads": replace(
        _LEVELS,
        title="Two ranks, or one process with two threads, on the same global batch",
        program="ranks_or_threads.py",
        ratios=[Ratio("two threads", name) for name in ("unsharded", "level 2")],
        binds_ranks=False,
        default_malloc=True,
    ),
    "deepspeed-all-reduce": Suite(
        title="All-reduce of float32 beside DeepSpeed's",
        program="deepspeed_all_reduce.py",
        turn_milliseconds=25,
        case_heading="Size",
        cases=_SIZES,
        ratios=_OVER_DEEPSPEED,
        targets=[
            *(Target(ratio, "at least", 1.1, list(_SIZES)) for ratio in _OVER_DEEPSPEED),
            *(Target(ratio, "at least", 1, list(_SIZES), each=True) for ratio in _OVER_DEEPSPEED),
        ],
        needs_deepspeed=True,
    ),
    "deepspeed-step": Suite(
        title="Sharded training step beside DeepSpeed's",
        program="deepspeed_step.py",
        turn_milliseconds=100,
        case_heading="Workload",
        cases={workload: workload for workload in WORKLOADS},
        ratios=[Ratio("DeepSpeed", "alone"), Ratio("DeepSpeed", "level 2")],
        targets=[],
        needs_deepspeed=True,
    ),
    "pretrained-step": Suite(
        title="Level-3 step of a pretrained model",
        program="pretrained_step.py",
        turn_milliseconds=100,
        case_heading="Model",
        cases={PRETRAINED: PRETRAINED},
        ratios=[_FSDP2_OVER_ISOGRAD],
        targets=[Target(_FSDP2_OVER_ISOGRAD, "at least", 1, [PRETRAINED])],
    ),
    "scale": Suite(
        title="Training step at ten times the size",
        program="scale.py",
        turn_milliseconds=100,
        case_heading="Step",
        cases={
            "alone": "Alone",
            "unsharded": "Unsharded",
            "level_2": "Level 2",
            "level_3": "Level 3",
            "start": "Wrapping at level 2, and the first step",
        },
        ratios=[Ratio("10 × elements", "base"), Ratio("10 × tensors", "base")],
        targets=[],
    ),
    "pipeline": Suite(
        title="Forward and backward in 2 stages and 8 micro-batches",
        program="pipeline_step.py",
        turn_milliseconds=200,
        case_heading="Workload",
        cases={workload: workload for workload in ("deep", "gpt")},
        ratios=[Ratio("isograd", "ideal"), Ratio("torch", "isograd")],
        targets=[
            Target(Ratio("torch", "isograd"), "at least", 1, ["deep", "gpt"], each=True),
            Target(Ratio("isograd", "ideal"), "at most", 1.1, ["gpt"]),
        ],
    ),
    "tensor": Suite(
        title="The gpt workload with its layers split between the ranks",
        program="tensor_step.py",
        turn_milliseconds=300,
        case_heading="Call",
        cases={"step": "Training step", "token": "Forward pass of one token"},
        ratios=[Ratio("alone", "isograd"), _OVER_DTENSOR],
        targets=[
            Target(_OVER_DTENSOR, "at least", 1.3, ["step"]),
            Target(_OVER_DTENSOR, "at least", 2, ["token"]),
        ],
    ),
    "checks": Suite(
        title="The checks for drift and for gradients that are not finite",
        program="checks.py",
        turn_milliseconds=100,
        case_heading="Workload",
        cases={workload: workload for workload in ("gpt", "wide")},
        ratios=[_CHECKS_COST],
        targets=[Target(_CHECKS_COST, "at most", 1.02, ["gpt", "wide"], each=True)],
    ),
    "save-stall": Suite(
        title="The time for which a save holds up training",
        program="save_stall.py",
        turn_milliseconds=0,
        case_heading="Checkpoint",
        cases=SAVES,
        ratios=[_STALL, _STALL_OVER_TORCH],
        targets=[
            Target(_STALL, "at most", 0.2, list(SAVES), each=True),
            Target(_STALL_OVER_TORCH, "at most", 1, list(SAVES), each=True),
        ],
    ),
    "should-stop": Suite(
        title="Asking should_stop after each step",
        program="should_stop.py",
        turn_milliseconds=100,
        case_heading="Workload",
        cases={"tiny": "tiny"},
        ratios=[Ratio("step and call", "step")],
        targets=[Target(Ratio("step and call", "step"), "at most", 1.02, ["tiny"])],
    ),
    "elastic-step": Suite(
        title="A step of 8 micro-batches, with the ElasticTrainer and without",
        program="elastic_step.py",
        turn_milliseconds=100,
        case_heading="Workload",
        cases={"gpt": "gpt"},
        ratios=[_ELASTIC_COST],
        targets=[Target(_ELASTIC_COST, "at most", 1.15, ["gpt"])],
    ),
    "recovery": Suite(
        title="From the kill of a rank to the next committed step",
        program="recovery.py",
        turn_milliseconds=0,
        case_heading="Workload",
        cases={"tiny": "tiny"},
        ratios=_OVER_OUR_RECOVERY,
        targets=[Target(ratio, "at least", 1, ["tiny"]) for ratio in _OVER_OUR_RECOVERY],
        starts_its_jobs=True,
    ),
    "hosts": Suite(
        title="Training step on 2 hosts of 2 ranks",
        program="hosts_step.py",
        turn_milliseconds=100,
        case_heading="Workload",
        cases={case: case for case in (*WORKLOADS, *_BYTES)},
        ratios=[_OVER_TORCH],
        targets=[
            Target(_OVER_TORCH, "at least", 1, WORKLOADS, each=True),
            Target(_OVER_TORCH, "at least", 1, _BYTES, each=True),
        ],
        on_two_hosts=True,
    ),
    "hosts-hybrid": Suite(
        title="Bytes between 2 hosts of 2 ranks, with hybrid sharding and without",
        program="hosts_hybrid.py",
        turn_milliseconds=0,
        case_heading="Call",
        cases=_HYBRID_CASES["forward"] | _HYBRID_CASES["step"],
        ratios=[*_HYBRIDS, Ratio("level 3", "model")],
        # Each gradient must cross once in each direction. The rest is for the packets' headers.
        targets=[
            Target(ratio, "at most", bound, list(_HYBRID_CASES[phase]), each=True)
            for phase, bound in (("forward", 0.01), ("step", 2.02))
            for ratio in _HYBRIDS
        ],
        on_two_hosts=True,
    ),
    "rpc": Suite(
        title="Remote calls from Python",
        program="remote_calls.py",
        turn_milliseconds=150,
        case_heading="Call",
        cases={"small": "Small round trip", "large": "16 MiB both ways", "backward": "Backward"},
        ratios=[_OVER_TORCH_RPC],
        targets=[
            Target(_OVER_TORCH_RPC, "at least", 2, ["small"]),
            Target(_OVER_TORCH_RPC, "at least", 1, ["large", "backward"], each=True),
        ],
    ),
}

GPU_SUITES = {
    "gpu-step": replace(
        SUITES["python-step"],
        title="Training step on GPUs",
        program="gpu_step.py",
        targets=[Target(_OVER_TORCH, "at least", 1, WORKLOADS, each=True)],
    ),
    "gpu-sharded-step": replace(
        SUITES["python-sharded-step"],
        title="Sharded training step on GPUs",
        program="gpu_sharded_step.py",
        ratios=[Ratio("ZeRO", "level 1"), Ratio("ZeRO", "level 2"), _OVER_FSDP2],
        targets=[Target(_OVER_FSDP2, "at least", 1, WORKLOADS, each=True)],
    ),
}
#: For the memory on GPUs: each sharder, and the peer's that it may not exceed.
GPU_MEMORY_PAIRS = {"unsharded": "torch_ddp", "level_3": "fsdp2"}

MEMORY_RANKS = 4
MEMORY_SLACK = 1.25
#: For each level: its sharder, its peer's name and sharder, and the ideal bytes per parameter. At
#: level 3 that includes two of the model's 16 modules.
MEMORY_LEVELS = (
    ("level_1", "ZeRO", "zero", 8 + 8 / MEMORY_RANKS),
    ("level_2", "FairScale", "fairscale", 4 + 12 / MEMORY_RANKS),
    ("level_3", "FSDP2", "fsdp2", 16 / MEMORY_RANKS + 4 * 2 / 16),
)
#: For each layout on 4 ranks: its label, its formula, and that formula's value. T ranks split a
#: layer, there are S stages, and N ranks shard. Two of the 16 modules, gathered, add 0.5.
MEMORY_LAYOUTS = {
    "tensor": ("Tensor, T = 4", "16/T", 16 / 4),
    "tensor_level_3": ("Tensor and level 3, T = N = 2", "(16/N + 0.5)/T", (16 / 2 + 0.5) / 2),
    "hybrid_level_2": ("Hybrid level 2, N = 2", "4 + 12/N", 4 + 12 / 2),
    "hybrid_level_3": ("Hybrid level 3, N = 2", "16/N + 0.5", 16 / 2 + 0.5),
    "pipeline_level_2": ("Pipeline at level 2, S = N = 2", "(4 + 12/N)/S", (4 + 12 / 2) / 2),
    "pipeline_level_2_kept": ("The same, keeping all", "(8 + 12/N)/S", (8 + 12 / 2) / 2),
    "pipeline_level_3": ("Pipeline at level 3, S = N = 2", "16/N/S + 0.5", 16 / 2 / 2 + 0.5),
    "pipeline_level_3_kept": ("The same, keeping all", "(8 + 16/N)/S", (8 + 16 / 2) / 2),
    "elastic_level_2": ("ElasticTrainer at level 2, N = 4", "4 + 20/N", 4 + 20 / 4),
}
#: The depth and width of the models on which memory's growth is shown.
MEMORY_SCALES = {"base": (32, 512), "10 × elements": (32, 1620), "10 × tensors": (320, 512)}
#: With the second, glibc returns every large block to the system as soon as it is freed.
MALLOC_SETTINGS: Mapping[str, Mapping[str, str]] = {
    "defaults": {},
    "eager": {"MALLOC_MMAP_THRESHOLD_": str(64 * _KIB)},
}
