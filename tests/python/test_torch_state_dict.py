"""torch's `get_state_dict` and `set_state_dict`, and checkpoints that pass to and from FSDP2."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import isograd
from ranks import run_ranks

WHOLE = StateDictOptions(full_state_dict=True)


def build(layout, seed, dtype=torch.float32):
    """`layout` is a level of sharding, "fsdp2" or "alone"."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(70, 130), nn.Tanh(), nn.Linear(130, 70)).to(dtype)
    model[0].bias.requires_grad_(False)
    if layout == "fsdp2":
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh)
    if layout in ("fsdp2", "alone"):
        return model, torch.optim.AdamW(model.parameters(), lr=0.01 + seed)
    optimizer = isograd.ShardedOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01 + seed)
    if layout == 1:
        return isograd.DistributedDataParallel(model), optimizer
    return isograd.ShardedDataParallel(model, optimizer, "auto" if layout == 3 else ()), optimizer


def train(model, optimizer, steps):
    """All ranks have the same batch, so the result is that of one process."""
    for step in steps:
        batch = torch.randn(8, 70, generator=torch.Generator().manual_seed(step))
        model(batch.to(next(model.parameters()).dtype)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def assert_went_on_like_one_process(model, optimizer):
    state, optimizer_state = get_state_dict(*train(model, optimizer, [2, 3]), options=WHOLE)
    expected, expected_optimizer = get_state_dict(*train(*build("alone", 0), range(4)))
    assert_close(state, expected, rtol=0, atol=1e-5)
    assert_close(optimizer_state["state"], expected_optimizer["state"], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("saver", "loader", "flatten"),
    [("fsdp2", 3, False), (3, "fsdp2", False), (1, 2, False), (2, 1, True), ("fsdp2", 3, True)],
)
def test_a_distributed_checkpoint_resumes_under_another_layout(saver, loader, flatten, tmp_path):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)

    def save(rank):
        model, optimizer = train(*build(saver, 0), [0, 1])
        state = get_state_dict(model, optimizer, options=options)
        dcp.save({"model": state[0], "optimizer": state[1]}, checkpoint_id=tmp_path)
        assert_went_on_like_one_process(model, optimizer)

    def load(rank):
        model, optimizer = build(loader, 1)
        state = get_state_dict(model, optimizer, options=options)
        dcp.load({"model": state[0], "optimizer": state[1]}, checkpoint_id=tmp_path)
        set_state_dict(
            model, optimizer, model_state_dict=state[0], optim_state_dict=state[1], options=options
        )
        assert_went_on_like_one_process(model, optimizer)

    run_ranks(2, save)
    run_ranks(3, load)


@pytest.mark.parametrize("level", [1, 3])
def test_rank_0_can_broadcast_a_whole_state(level):
    def run(rank):
        state = get_state_dict(*train(*build("alone", 0), [0, 1])) if rank == 0 else ({}, {})
        model, optimizer = build(level, 1)
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(model, state[0], options=options)
        set_optimizer_state_dict(model, optimizer, state[1], options=options)
        assert_went_on_like_one_process(model, optimizer)

    run_ranks(2, run)


def test_getting_the_state_of_a_new_optimizer_does_not_step_it():
    def run(rank):
        model, optimizer = build(3, 0)
        state = get_state_dict(model, optimizer)[1]["state"]
        assert state["2.weight"]["exp_avg"].shape == (70, 130)
        assert not optimizer.state
        with pytest.raises(isograd.UsageError, match="only a share"):
            optimizer.state_dict()
        assert_went_on_like_one_process(*train(model, optimizer, [0, 1]))

    run_ranks(2, run)


@pytest.mark.parametrize("saver", [3, "fsdp2"])
def test_master_weights_are_restored_or_taken_from_the_weights(saver, tmp_path):
    def run(rank):
        first = train(*build(saver, 0, torch.bfloat16), [0, 1])
        dcp.save({"both": list(get_state_dict(*first))}, checkpoint_id=tmp_path)
        second = build(3, 1, torch.bfloat16)
        state = list(get_state_dict(*second))
        planner = dcp.DefaultLoadPlanner(allow_partial_load=saver == "fsdp2")
        dcp.load({"both": state}, checkpoint_id=tmp_path, planner=planner)
        set_state_dict(*second, model_state_dict=state[0], optim_state_dict=state[1])
        weights = [get_state_dict(*train(*each, [2]), options=WHOLE)[0] for each in (first, second)]
        assert_close(*weights, rtol=0, atol=0 if saver == 3 else 2e-3)

    run_ranks(2, run)


def test_an_optimizer_inside_accelerates_wrapper_is_not_stepped():
    def run(rank):
        isograd.init()
        model, optimizer = train(*build(3, 0), [0, 1])
        wrapped = Accelerator(cpu=True).prepare_optimizer(optimizer, device_placement=False)
        assert get_state_dict(model, wrapped)[1]["state"]["2.weight"]["step"] == 2
        assert_went_on_like_one_process(model, optimizer)

    run_ranks(2, run, backend=None)
