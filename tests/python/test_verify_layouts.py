"""verify on tensor parallelism, hybrid sharding, sharded pipelines and DTensors."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import isograd
from ranks import run_ranks

# The ranks do not divide the words, and a slice of each matrix is large enough for several shards.
WORDS, WIDTH, HEADS, HEAD_WIDTH = 301, 64, 4, 48
MICROBATCHES, MAX_NORM = 2, 0.1
PLAN = {"0": "embedding_rowwise", "4": "colwise_gather_output"}
PLAN |= {"*.up": "colwise", "*.norm": "replicated_with_grad_allreduce", "*.down": "rowwise"}
HEAD_NORMS = [f"{block}.norm.{kind}" for block in (1, 2) for kind in ("weight", "bias")]


class Block(nn.Module):
    """Under tensor parallelism its norm sees only some heads, and gets a partial gradient."""

    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, HEADS * HEAD_WIDTH)
        self.norm = nn.LayerNorm(HEAD_WIDTH)
        self.down = nn.Linear(HEADS * HEAD_WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(
            self.norm(self.up(x).unflatten(-1, (-1, HEAD_WIDTH))).tanh().flatten(-2)
        )


def make_model():
    first, last = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
    nn.init.normal_(first.weight, std=0.2)
    last.weight = first.weight
    return nn.Sequential(first, Block(), Block(), nn.LayerNorm(WIDTH), last)


def data(batch):
    return torch.randint(WORDS, (2, 2, 6), generator=torch.Generator().manual_seed(batch))


def entropy(logits, targets):
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def loss(model, batch):
    inputs, targets = data(batch)
    return entropy(model(inputs), targets)


def batches_of(replica):
    return range(replica * MICROBATCHES, (replica + 1) * MICROBATCHES)


def accumulate(model, replica, factor=1):
    for batch in batches_of(replica):
        (loss(model, batch) * factor / MICROBATCHES).backward()


def adamw(parameters):
    return optim.AdamW(parameters, 1e-2)


def verify(step, replicas, **options):
    options = {"optimizer": adamw, "microbatches": MICROBATCHES} | options
    return isograd.verify(make_model, loss, step=step, replicas=replicas, **options)


def causes(result, of="gradient"):
    return {each.name: each.cause for each in result.differences if each.of == of}


def everywhere(cause):
    return {name: cause for name, _ in make_model().named_parameters()}


def check_layout(step, replicas, **options):
    """`step(model, factor)` must pass as it is, and fail in every gradient with another factor."""
    right = verify(functools.partial(step, factor=1), replicas, **options)
    assert right.ok, (step, right)
    wrong = verify(functools.partial(step, factor=1.25), replicas, **options)
    assert causes(wrong) == everywhere("scaled"), (step, wrong)


def mesh_of(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def sharded_adamw(model, group):
    return isograd.ShardedOptimizer(model.parameters(), optim.AdamW, group, lr=1e-2)


def test_tensor_parallelism_and_hybrid_sharding():
    def rank_main(rank):
        mesh = mesh_of(copy=2, shard=2, tensor=2)

        def hybrid(model, factor, *, level, splits):
            if splits:
                isograd.tensor_parallel(model, PLAN, mesh["tensor"])
            optimizer = sharded_adamw(model, mesh["shard"])
            units = [model, model[1], model[2]] if level == 3 else []
            wrapped = isograd.ShardedDataParallel(
                model, optimizer, units, replicate_group=mesh["copy"]
            )
            accumulate(wrapped, rank // 2, factor)
            return optimizer, isograd.clip_grad_norm(wrapped, MAX_NORM)

        for level, splits in [(2, True), (3, True), (3, False)]:
            step = functools.partial(hybrid, level=level, splits=splits)
            check_layout(step, replicas=4, max_norm=MAX_NORM)

    run_ranks(8, rank_main, deadline=180)


def test_sharded_pipelines_with_tensor_parallelism():
    def rank_main(_rank):
        mesh = mesh_of(pipeline=4, tensor=2)

        def staged(model, factor, *, level, shared):
            isograd.tensor_parallel(model, PLAN, mesh["tensor"])
            pipeline = isograd.Pipeline(
                model, entropy, 2, 2, balance=[2, 3], shared=shared, process_group=mesh["pipeline"]
            )
            optimizer = sharded_adamw(pipeline, pipeline.data_group)
            pipeline.shard(optimizer, [model[1], model[2]] if level == 3 else [])
            batch = torch.cat([data(each) for each in batches_of(pipeline.replica)], dim=1)
            pipeline.forward_backward(*batch, loss_scale=factor)
            return optimizer, pipeline.clip_grad_norm(MAX_NORM)

        for level, shared in [(2, "transmit"), (3, "replicate")]:
            step = functools.partial(staged, level=level, shared=shared)
            check_layout(step, replicas=2, max_norm=MAX_NORM)

    run_ranks(8, rank_main, deadline=180)


def test_slices_are_checked_on_the_ranks_that_have_them():
    def rank_main(rank):
        mesh = mesh_of(data=2, tensor=2)

        def split():
            return isograd.tensor_parallel(make_model(), PLAN, mesh["tensor"])

        def step(model, spoil=False):
            wrapped = isograd.DistributedDataParallel(model, process_group=mesh["data"])
            accumulate(wrapped, rank // 2)
            if spoil and rank == 3:
                model[1].up.weight.grad[0, 0] += 1

        assert verify(step, 2, make_parallel=split)
        spoilt = verify(functools.partial(step, spoil=True), 2, make_parallel=split)
        assert [
            (each.name, each.ranks) for each in spoilt.differences if each.of == "gradient"
        ] == [("1.up.weight", [3])]
        unreduced = verify(lambda model: accumulate(model, rank // 2), 2, make_parallel=split)
        assert causes(unreduced) == everywhere("never_reduced")
        with pytest.raises(isograd.UsageError, match=r"0\.weight is split"):
            isograd.verify(split, loss)

    run_ranks(4, rank_main)


def parallelize(model, mesh, *, sums=None):
    """With torch's DTensors. `sums` says when the head norms' partial gradients are summed."""

    def summed(gradient):
        dist.all_reduce(gradient, group=mesh.get_group())
        return gradient

    def sum_accumulated(parameter):
        summed(parameter.grad)

    def hook(module, _inputs):
        for parameter in module.parameters():
            if sums == "each gradient" and not parameter._backward_hooks:
                parameter.register_hook(lambda gradient: summed(gradient.clone()))
            elif sums == "what has accumulated" and not hasattr(parameter, "is_hooked"):
                parameter.is_hooked = parameter.register_post_accumulate_grad_hook(sum_accumulated)

    for block in model[1:3]:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
        block.norm.register_forward_pre_hook(hook)
    return model


def test_set_ups_of_torch_alone():
    def rank_main(rank):
        flat, hybrid, grid = mesh_of(data=4), mesh_of(copy=2, shard=2), mesh_of(data=2, tensor=2)

        def fsdp(model, factor, *, mesh, **options):
            for module in (model[1], model[2], model):
                fully_shard(module, mesh=mesh, **options)
            accumulate(model, rank, factor)
            return adamw(model.parameters()), nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)

        def fsdp_of_slices(model, factor):
            """A column-wise weight is then divided twice along one dimension."""
            parallelize(model, grid["tensor"], sums="each gradient")
            fully_shard(model, mesh=grid["data"])
            accumulate(model, rank // 2, factor)

        def stays_gathered(model):
            fully_shard(model, mesh=hybrid).set_reshard_after_backward(False)
            return model

        half = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
        for options in [{"mesh": hybrid}, {"mesh": flat, "mp_policy": half}]:
            check_layout(functools.partial(fsdp, **options), replicas=4, max_norm=MAX_NORM)
        check_layout(fsdp_of_slices, replicas=2)
        assert isograd.verify(make_model, loss, wrap=stays_gathered)
        wrap = functools.partial(fully_shard, mesh=hybrid)
        assert isograd.verify(make_model, loss, wrap=wrap, max_norm=MAX_NORM)

    run_ranks(4, rank_main, backend="gloo", deadline=180)


def test_a_gradient_that_a_dtensor_calls_partial_is_right():
    def rank_main(_rank):
        def step(model):
            parallelize_module(model[3], mesh_of(tensor=2), SequenceParallel())
            model[3].register_forward_pre_hook(scatter, prepend=True)
            model[3].register_forward_hook(lambda _module, _inputs, y: y.full_tensor())
            accumulate(model, 0)
            assert model[3].weight.grad.placements[0].is_partial()

        def scatter(module, inputs):
            return DTensor.from_local(inputs[0], module.weight.device_mesh)

        result = verify(step, 1)
        assert result.ok, result

    run_ranks(2, rank_main, backend="gloo")


def test_faults_in_partial_gradients_are_named():
    def rank_main(rank):
        mesh = mesh_of(data=2, tensor=2)

        def step(model, *, sums, wraps):
            parallelize(model, mesh["tensor"], sums=sums)
            if wraps == "fsdp":
                fully_shard(model, mesh=mesh["data"])
            elif wraps == "ours":
                model = isograd.DistributedDataParallel(model, process_group=mesh["data"])
            accumulate(model, rank // 2 if wraps else 0)

        for sums, wraps, cause in [
            ("each gradient", "ours", None),
            (None, None, "partial_not_summed"),
            (None, "fsdp", "partial_not_summed"),
            ("what has accumulated", None, "summed_again"),
        ]:
            result = verify(functools.partial(step, sums=sums, wraps=wraps), 2 if wraps else 1)
            assert causes(result) == dict.fromkeys(HEAD_NORMS if cause else [], cause), result
            assert result.ok == (cause is None)

    run_ranks(4, rank_main, deadline=120)


def test_faults_in_the_norm_are_named():
    def rank_main(_rank):
        mesh = mesh_of(tensor=2)

        def step(model, *, counts, reduces=True):
            accumulate(parallelize(model, mesh, sums="each gradient"), 0)
            squares = torch.zeros(())
            for gradient in (parameter.grad for parameter in model.parameters()):
                local = gradient.to_local() if isinstance(gradient, DTensor) else gradient
                if local.shape != gradient.shape or counts:
                    squares += local.square().sum()
            if reduces:
                dist.all_reduce(squares)
            for parameter in model.parameters():
                parameter.grad.mul_(min(1, MAX_NORM / (squares.sqrt().item() + 1e-6)))
            return squares.sqrt()

        return [
            verify(functools.partial(step, **options), 1, max_norm=MAX_NORM, optimizer=None)
            for options in [
                {"counts": dist.get_rank() == 0},
                {"counts": True},
                {"counts": True, "reduces": False},
                {"counts": False},
            ]
        ]

    right, twice, local, other = run_ranks(2, rank_main)[0]
    assert right.ok, right
    for result, cause in [(twice, "counted_twice"), (local, "never_reduced"), (other, "unknown")]:
        assert (causes(result), causes(result, "norm")) == ({}, {"norm": cause}), result
    assert causes(twice, "weight") == everywhere("gradient")
    assert "The clipping norm differs by" in twice.summary


def test_a_tie_that_parallelize_module_has_cut_is_found():
    def step(model):
        whole = Replicate()
        plan = {
            "0": RowwiseParallel(input_layouts=whole),
            "4": ColwiseParallel(output_layouts=whole),
        }
        accumulate(parallelize_module(model, mesh_of(tensor=2), plan), 0)

    result = run_ranks(2, lambda _: verify(step, 1), backend="gloo")[0]
    assert causes(result) == {"0.weight": "stage_missing"}, result


def test_a_tied_copy_without_a_gradient_is_found_on_its_stage():
    def rank_main(rank):
        def ours(model, *, drops):
            pipeline = isograd.Pipeline(model, entropy, balance=[2, 3])
            pipeline.forward_backward(*data(0))
            if drops:
                model[0].weight.grad = None

        def by_hand(model, *, drops):
            """With FSDP on each stage, whose parameters are other tensors than the model's."""
            stage = fully_shard(model[2:] if rank else model[:2], mesh=alone)
            inputs, targets = data(0)
            hidden = torch.empty(*inputs.shape, WIDTH) if rank else stage(inputs)
            dist.broadcast(hidden.detach(), 0)
            if rank:
                entropy(stage(hidden.requires_grad_()), targets).backward()
            gradient = hidden.grad if rank else torch.empty_like(hidden)
            dist.broadcast(gradient, 1)
            if not rank:
                hidden.backward(gradient)
            tied = model[4 * rank].weight
            dist.all_reduce(tied.grad.to_local())
            if drops:
                tied.grad = None

        alone = mesh_of(stage=2, data=1)["data"]
        for step, stage in itertools.product([ours, by_hand], [None, 0, 1]):
            result = verify(functools.partial(step, drops=rank == stage), 1, microbatches=1)
            found = [(each.name, each.cause, each.ranks) for each in result.differences]
            assert found == ([] if stage is None else [("0.weight", "no_gradient", [stage])]), (
                result
            )

    run_ranks(2, rank_main)


def test_a_slice_that_verify_cannot_place_is_refused():
    def by_hand(model):
        model[1].up.bias = nn.Parameter(model[1].up.bias.detach().chunk(2)[dist.get_rank()])
        model[1].up.bias.sum().backward()

    def rank_main(_rank):
        with pytest.raises(isograd.UsageError, match=r"1.up.bias has the sizes \[96\]"):
            verify(by_hand, 1)
        with pytest.raises(isograd.UsageError, match=r"1\.up\.weight is split"):
            isograd.verify(lambda: parallelize(make_model(), mesh_of(tensor=2)), loss)
        with pytest.raises(isograd.UsageError, match="which the whole model lacks"):
            isograd.verify(make_model, loss, make_parallel=Block)
        assert isograd.verify(make_model, loss)

    run_ranks(2, rank_main)
