"""Tensor parallelism, hybrid sharding, sharded pipelines and DTensors, where they meet the rest."""

import contextlib
import copy
import json
import subprocess

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

import isograd
from ranks import run_ranks
from split_models import PLAN, cross_entropy, loss_of, net, tokens

ADAM = {"lr": 0.05, "eps": 1e-4}


def mesh_of(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner"))


def train(model, optimizer, steps, replica=0, replicas=1):
    for step in steps:
        optimizer.zero_grad()
        for micro_batch in range(2):
            loss = loss_of(model, tokens(2 * step + micro_batch).chunk(replicas)[replica])
            (model.track(loss) if hasattr(model, "track") else loss).backward()
        assert isograd.clip_grad_norm(model, 0.1) > 0.1
        optimizer.step()


def trained_alone(steps):
    model = net()
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    train(model, optimizer, range(steps))
    return model, optimizer


def wrapped(model, group, level, **options):
    if level == 0:
        optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    else:
        optimizer = isograd.ShardedOptimizer(model.parameters(), torch.optim.AdamW, group, **ADAM)
    if level < 2:
        return isograd.DistributedDataParallel(model, process_group=group), optimizer
    units = "auto" if level == 3 else ()
    return isograd.ShardedDataParallel(model, optimizer, units, **options), optimizer


def as_dtensors(model, mesh):
    styles = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    for block in model.blocks:
        # DTensor's styles need even widths unless the activations stay DTensors.
        styles["up"] = styles["gate"] = ColwiseParallel(use_local_output=False)
        block.scale.factor = nn.Parameter(
            torch.distributed.tensor.distribute_tensor(block.scale.factor.detach(), mesh)
        )
        parallelize_module(block, mesh, styles)
    return model


@pytest.mark.parametrize("backend", ["isograd", "gloo"])
def test_a_run_moves_through_every_layout_by_its_checkpoints(tmp_path, backend):
    def run(rank):
        mesh = mesh_of(2, 2)
        outer, inner = mesh["outer"], mesh["inner"]
        row, column = mesh.get_coordinate()
        columns = {"blocks.*.up": "rowwise_split_input", "embedding": "embedding_colwise"}

        def unwrapped(model):
            return model, torch.optim.AdamW(model.parameters(), **ADAM)

        layouts = [
            lambda: (*wrapped(isograd.tensor_parallel(net(), PLAN, inner), outer, 3), row, 2),
            lambda: (*wrapped(net(rank), inner, 3, replicate_group=outer), rank, 4),
            lambda: (*wrapped(isograd.tensor_parallel(net(1), PLAN, outer), inner, 1), column, 2),
            lambda: (*unwrapped(isograd.tensor_parallel(net(1), columns)), 0, 1),
            lambda: (*wrapped(as_dtensors(net(1), inner), outer, 3), row, 2),
            lambda: (*unwrapped(as_dtensors(net(1), init_device_mesh("cpu", (4,)))), 0, 1),
            lambda: (*wrapped(as_dtensors(net(1), inner), outer, 0), row, 2),
            lambda: (*wrapped(net(rank), outer, 2, replicate_group=inner), rank, 4),
            lambda: (*wrapped(isograd.tensor_parallel(net(1), PLAN, inner), outer, 2), row, 2),
        ]
        for step, layout in enumerate(layouts):
            model, optimizer, replica, replicas = layout()
            if step > 0:
                assert isograd.load(tmp_path / "run", model, optimizer) == step
            train(model, optimizer, [step], replica, replicas)
            isograd.save_async(tmp_path / "run", model, optimizer, step + 1, rank_state=rank).wait()
            assert isograd.load_rank_states(tmp_path / "run") == [0, 1, 2, 3]
        return {name: value.clone() for name, value in model.module.state_dict().items()}

    twin, twins_optimizer = trained_alone(9)
    for state in run_ranks(4, run, backend=backend, deadline=120):
        assert_close(state, dict(twin.state_dict()))
    model, optimizer = trained_alone(0)
    isograd.load(tmp_path / "run", model, optimizer)
    assert_close(optimizer.state_dict()["state"], twins_optimizer.state_dict()["state"])

    subprocess.run(["isograd", "export", tmp_path / "run", tmp_path / "m.safetensors"], check=True)
    assert_close(load_file(tmp_path / "m.safetensors"), dict(twin.state_dict()))
    command = ["isograd", "inspect", tmp_path / "run", "--verify", "--json"]
    assert "#0" not in json.dumps(json.loads(subprocess.check_output(command)))


@pytest.mark.parametrize("layout", ["tensor 0", "tensor 2", "tensor 3", "hybrid 2", "hybrid 3"])
def test_an_exception_on_one_rank_aborts_the_step_on_all(layout):
    def run(rank):
        kind, level = layout.split()
        mesh, inner = mesh_of(2, 2), net()
        if kind == "tensor":
            isograd.tensor_parallel(inner, PLAN, mesh["inner"])
            model, optimizer = wrapped(inner, mesh["outer"], int(level))
            share = rank // 2, 2
        else:
            model, optimizer = wrapped(
                inner, mesh["inner"], int(level), replicate_group=mesh["outer"]
            )
            share = rank, 4

        def fail(*arguments):
            raise ZeroDivisionError("planted")

        def fail_in_backward(module, inputs, output):
            output.register_hook(fail)

        places = [inner.embedding, inner.blocks[1].gate, inner.head]
        faults = [(place, hook) for place in places for hook in (fail, fail_in_backward)]
        for step, (place, hook) in enumerate(faults):
            is_thrower = rank == step % 4
            with (
                place.register_forward_hook(hook) if is_thrower else contextlib.nullcontext(),
                pytest.raises(ZeroDivisionError if is_thrower else isograd.StepAbortedError),
            ):
                train(model, optimizer, [step], *share)
            train(model, optimizer, [step], *share)
        assert_close(inner.state_dict(), trained_alone(len(faults))[0].state_dict())

    run_ranks(4, run)


def test_hybrid_sharding_refuses_groups_that_do_not_cross_and_notices_drift():
    def run(rank):
        mesh = mesh_of(2, 2)
        with pytest.raises(isograd.UsageError, match="must cross"):
            wrapped(net(), mesh["inner"], 2, replicate_group=dist.group.WORLD)
        with pytest.raises(isograd.UsageError, match="mesh has 2"):
            wrapped(net(), mesh, 2)
        model, optimizer = wrapped(net(), mesh["inner"], 3, replicate_group=mesh["outer"])
        assert "replicated in 2 groups" in repr(model)
        with pytest.raises(isograd.UsageError, match="count_samples"):
            model.join()
        optimizer.param_groups[0]["lr"] /= 1 + rank // 2
        with pytest.raises(isograd.MismatchError, match="has drifted"):
            train(model, optimizer, range(64), rank, 4)

    run_ranks(4, run)


def test_an_edit_that_differs_between_hybrid_groups_fails_the_next_pass():
    def run(rank):
        mesh = mesh_of(2, 2)
        model, optimizer = wrapped(net(), mesh["inner"], 3, replicate_group=mesh["outer"])
        weight = model.module.blocks[1].up.weight
        with model.gathered(), torch.no_grad():
            weight.fill_(1)
        train(model, optimizer, range(1), rank, 4)
        with model.gathered(), torch.no_grad():
            weight.fill_(rank // 2)
        with pytest.raises(isograd.MismatchError, match=r"up\.weight has drifted"):
            train(model, optimizer, range(1), rank, 4)

    run_ranks(4, run)


def pipeline_of(model, units, keep_mb, **options):
    pipeline = isograd.Pipeline(model, cross_entropy, 2, 3, split_at="blocks.1", **options)
    group = pipeline.data_group
    optimizer = isograd.ShardedOptimizer(pipeline.parameters(), torch.optim.AdamW, group, **ADAM)
    pipeline.shard(optimizer, units, keep_mb=keep_mb)
    return pipeline, optimizer


@pytest.mark.parametrize(
    ("level", "keep_mb", "options"),
    [
        (2, 1, {}),
        (2, 0, {"shared": "transmit"}),
        (3, 1, {"recompute": True}),
        (3, 0, {"schedule": "gpipe", "recompute": True}),
        (3, 0, {}),
    ],
)
def test_a_sharded_pipeline_takes_uneven_batches_and_survives_an_exception(level, keep_mb, options):
    def run(rank):
        model = net()
        units = list(model.blocks) if level == 3 else ()
        pipeline, optimizer = pipeline_of(model, units, keep_mb, **options)
        own_block = model.blocks[pipeline.stage]
        if level == 3:
            with pytest.raises(RuntimeError, match="sharded"):
                own_block.up.weight.sum()

        def fail(*arguments):
            raise ZeroDivisionError("planted")

        def fail_in_backward(module, inputs, output):
            output.register_hook(fail)

        twin = net()
        twins_optimizer = torch.optim.AdamW(twin.parameters(), **ADAM)
        for step, first_rows in enumerate([3, 1, 6, 0]):
            batch = tokens(step, rows=6)
            own = batch.split([first_rows, 6 - first_rows])[pipeline.replica]
            pipeline.forward_backward(own, own)
            hook = fail if step % 2 == 0 else fail_in_backward
            throws = rank == [0, 3, 2, 1][step]
            with (
                own_block.gate.register_forward_hook(hook) if throws else contextlib.nullcontext(),
                pytest.raises(isograd.StepAbortedError, match="planted"),
            ):
                pipeline.forward_backward(own, own)
            loss = pipeline.forward_backward(own, own)
            expected = cross_entropy(twin(batch), batch)
            (2 * expected).backward()
            assert_close(loss, expected.float())
            assert_close(pipeline.evaluate(own, own), loss)
            assert_close(pipeline.clip_grad_norm(0.1), isograd.clip_grad_norm(twin, 0.1).float())
            for each in (optimizer, twins_optimizer):
                each.step()
                each.zero_grad()
        state = pipeline.state_dict()
        assert_close(state, {name: twin.state_dict()[name] for name in state})
        pipeline.load_state_dict(net(1).state_dict())
        assert_close(pipeline.state_dict(), {name: net(1).state_dict()[name] for name in state})

    run_ranks(4, run)


def test_a_stage_gathers_as_often_as_its_memory_setting_demands():
    def run(rank):
        gathers = []
        for keep_mb in (1, 0):
            pipeline, optimizer = pipeline_of(net(), "auto", keep_mb)
            with torch.profiler.profile() as profile:
                pipeline.forward_backward(tokens(0), tokens(0))
            gathers.append(sum("gathering of sharded" in event.name for event in profile.events()))
        with pytest.raises(isograd.UsageError, match="sharded already"):
            pipeline.shard(optimizer)
        pipeline = isograd.Pipeline(net(), cross_entropy, 2, split_at="blocks.1")
        with pytest.raises(isograd.UsageError, match="data_group"):
            pipeline.shard(isograd.ShardedOptimizer([torch.zeros(1)], torch.optim.SGD))
        return gathers

    # Stage 0 has one unit, which three micro-batches use in forward and in backward.
    assert run_ranks(4, run)[0] == [1, 6]


def test_optimizers_from_before_the_wrapper_follow_dtensors():
    def run(rank):
        mesh = mesh_of(2, 2)
        model = as_dtensors(net(), mesh["inner"])
        optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
        train(model, optimizer, [0])
        stale = list(model.parameters())
        wrapper = isograd.DistributedDataParallel(model, process_group=mesh["outer"])
        with pytest.raises(isograd.UsageError, match="from the model again"):
            torch.optim.SGD(stale).step()
        train(wrapper, optimizer, [1, 2], rank // 2, 2)
        assert_close(copy.deepcopy(model).state_dict(), trained_alone(3)[0].state_dict())

    run_ranks(4, run)
