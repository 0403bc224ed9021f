"""What a seed decides. All of it is plain data, drawn before any rank starts."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch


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
    # The step that adds group 1 to the optimizer, or -1 if the constructor gets it.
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
