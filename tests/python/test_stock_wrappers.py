"""torch's own ways to train, unchanged on the backend, against one process."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn.parallel import DistributedDataParallel

from ranks import run_ranks

SIZE = 3
STEPS = 4
SGD = {"lr": 0.3, "momentum": 0.5}


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(SIZE))).double()


def batch(step, rank=None):
    """The inputs and targets of one rank, or of all."""
    generator = torch.Generator().manual_seed(step)
    whole = torch.randn(2, 4 * SIZE, 8, generator=generator, dtype=torch.float64)
    return whole if rank is None else whole.chunk(SIZE, 1)[rank]


def train(model, rank=None, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), **SGD)
    for step in range(STEPS):
        inputs, targets = batch(step, rank)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    return weights(model)


def weights(model):
    return [parameter.detach() for parameter in model.parameters()]


@pytest.fixture(scope="module")
def alone():
    return train(make_model())


def test_distributed_data_parallel(alone):
    def run(rank):
        return train(DistributedDataParallel(make_model(), bucket_cap_mb=0.0005), rank)

    torch.testing.assert_close(run_ranks(SIZE, run), [alone] * SIZE)


def test_distributed_data_parallel_with_sparse_gradients():
    def run(rank):
        model = DistributedDataParallel(nn.Embedding(5, 2, sparse=True))
        model(torch.tensor([rank, 4])).sum().backward()
        return model.module.weight.grad.to_dense()

    expected = torch.tensor([1 / 3, 1 / 3, 1 / 3, 0, 1]).outer(torch.ones(2))
    torch.testing.assert_close(run_ranks(SIZE, run), [expected] * SIZE)


def test_power_sgd_hook_matches_gloo(alone):
    def run(rank):
        model = DistributedDataParallel(make_model())
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        return train(model, rank)

    compressed = run_ranks(SIZE, run)
    torch.testing.assert_close(compressed, run_ranks(SIZE, run, backend="gloo"))
    assert not torch.allclose(compressed[0][0], alone[0])


def test_zero_redundancy_optimizer(alone):
    def run(rank):
        model = DistributedDataParallel(make_model())
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, **SGD)
        trained = train(model, rank, optimizer)
        optimizer.consolidate_state_dict()
        assert rank != 0 or len(optimizer.state_dict()["state"]) == len(trained)
        return trained

    torch.testing.assert_close(run_ranks(SIZE, run), [alone] * SIZE)


def test_fully_shard(alone):
    def run(rank):
        mesh = init_device_mesh("cpu", (SIZE,))
        assert dist.get_backend(mesh.get_group()) == "isograd"
        model = make_model()
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        return [shard.full_tensor() for shard in train(model, rank)]

    torch.testing.assert_close(run_ranks(SIZE, run), [alone] * SIZE)


@pytest.mark.skipif(
    torch.__version__ < "2.10", reason="this torch's stages send an int64 and expect a float32"
)
def test_pipelining(alone):
    def run(rank):
        layer = make_model()[rank]
        stage = PipelineStage(layer, rank, SIZE, torch.device("cpu"))
        schedule = Schedule1F1B(stage, 4, nn.functional.mse_loss)
        optimizer = torch.optim.SGD(layer.parameters(), **SGD)
        for step in range(STEPS):
            inputs, targets = batch(step)
            optimizer.zero_grad()
            schedule.step(*([inputs] if rank == 0 else []), target=targets)
            optimizer.step()
        return weights(layer)

    torch.testing.assert_close([each for stage in run_ranks(SIZE, run) for each in stage], alone)
