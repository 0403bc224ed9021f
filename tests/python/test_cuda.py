"""What the Python wrappers add on a GPU. tests/device has the stream tests."""

import copy
import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

import isograd
from ranks import run_ranks
from sharded import ShardedTwins, Stack, every_level, rows
from twins import Layers, batch

GPUS = torch.cuda.device_count()
pytestmark = pytest.mark.skipif(GPUS == 0, reason="this machine has no GPU")
every_route = pytest.mark.parametrize("route", ["one rank", "one GPU", "nccl"])


def run_on(route, function, **options):
    def run(rank):
        if route == "one GPU":
            torch.cuda.set_device(0)
            torch.cuda.init()
        elif GPUS == 1:
            # NCCL then takes the ranks for different hosts, and connects them through loopback.
            os.environ["NCCL_HOSTID"] = f"rank{rank}"
        isograd.init()
        return function(rank)

    size = 1 if route == "one rank" else 2
    environment = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    return run_ranks(size, run, backend=None, environment=environment, deadline=120, **options)


def expect_steps(model, reference, loss_of, tolerance=1e-5):
    """`loss_of(model, rank, step)` takes a batch that is on the CPU."""
    size = dist.get_world_size()
    for step in range(3):
        model.zero_grad()
        reference.zero_grad()
        loss_of(model, dist.get_rank(), step).backward()
        for rank in range(size):
            (loss_of(reference, rank, step) / size).backward()
        for own, twin in zip(model.parameters(), reference.parameters(), strict=True):
            assert own.grad.layout == twin.grad.layout
            actual, expected = own.grad.cpu().to_dense(), twin.grad.to_dense()
            torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def wrapped(reference, **options):
    module = copy.deepcopy(reference).cuda()
    ids = [torch.cuda.current_device()]
    return isograd.DistributedDataParallel(module, ids, bucket_cap_mb=100 / 2**20, **options)


def squares(model, rank, step):
    return model(batch(rank, step), route="abc").square().sum()


@every_route
def test_init_picks_the_device_and_its_backend(route, capfd):
    def run(rank):
        total = torch.ones(2, device="cuda")
        dist.all_reduce(total)
        assert total.tolist() == [dist.get_world_size()] * 2
        return torch.cuda.current_device(), dist.get_backend_config()

    shared = route == "one GPU"
    for rank, (device, backends) in enumerate(run_on(route, run)):
        assert device == (0 if shared else rank % GPUS)
        assert backends == f"cpu:isograd,cuda:{'gloo' if shared else 'nccl'}"
    assert ("ranks 0 and 1 share the device" in capfd.readouterr().err) == shared


@every_route
def test_training_equals_one_cpu_process(route):
    def run(rank):
        torch.manual_seed(0)
        reference = Layers()
        for views in True, False:
            expect_steps(wrapped(reference, gradient_as_bucket_view=views), reference, squares)

        hooked = wrapped(reference)
        hooked.register_comm_hook(None, default_hooks.fp16_compress_hook)
        expect_steps(hooked, reference, squares, tolerance=1e-2)

        sparse = nn.Embedding(5, 3, sparse=True)
        rows = torch.tensor([[0, 1, 1], [1, 4, 2]])
        expect_steps(wrapped(sparse), sparse, lambda model, rank, _: model(rows[rank]).sum())

        with pytest.raises(isograd.UsageError, match="device_ids"):
            isograd.DistributedDataParallel(Layers().cuda(), device_ids=[0, 1])

    run_on(route, run)


@pytest.mark.parametrize("route", ["one rank", "nccl"])
def test_a_steady_step_makes_no_synchronising_call(route):
    def run(rank):
        layers = nn.Linear(4, 4), isograd.SyncBatchNorm(4), nn.Linear(4, 4), nn.BatchNorm1d(4)
        model = wrapped(nn.Sequential(*layers))
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        scaler = torch.GradScaler()
        inputs = batch(rank).cuda()
        for step in range(4):
            torch.cuda.set_sync_debug_mode("error" if step > 1 else "default")
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                loss = model(inputs).square().sum()
            model.count_samples(3)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        torch.cuda.set_sync_debug_mode("default")
        return [tensor.cpu() for tensor in model.state_dict().values()]

    states = run_on(route, run)
    torch.testing.assert_close(states[-1], states[0], rtol=0, atol=0)


@pytest.mark.parametrize("route", ["one GPU", "nccl"])
def test_ranks_with_different_numbers_of_batches_join(route):
    def run(rank):
        model = wrapped(Layers())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with model.join():
            for step in range(3 + 2 * rank):
                optimizer.zero_grad()
                squares(model, rank, step).backward()
                optimizer.step()
        return [tensor.cpu() for tensor in model.parameters()]

    first, second = run_on(route, run)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_a_dead_rank_aborts_torchs_own_communicator():
    def run(rank):
        total = torch.ones(2, device="cuda")
        dist.all_reduce(total)
        torch.cuda.synchronize()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.all_reduce(total)
        torch.cuda.synchronize()
        with pytest.raises(isograd.PeerError, match=r"Rank 1 .*died"):
            dist.all_reduce(torch.ones(2))

    # Destroying the group would join torch's watchdog, which sleeps for a minute after an error.
    run_on("nccl", run, may_die=[1], destroy=False)


def test_wraps_a_model_on_torchs_own_nccl_group():
    def run(rank):
        torch.manual_seed(0)
        reference = Layers()
        expect_steps(wrapped(reference), reference, squares)

    run_ranks(1, run, backend="nccl", environment={"NCCL_SOCKET_IFNAME": "lo"})


@every_route
@every_level
def test_each_level_of_sharding_trains_under_the_loss_scaler(route, level):
    def run(rank):
        twins = ShardedTwins(level, lambda: Stack().cuda())
        scaler = torch.amp.GradScaler(init_scale=4)

        def work(model, other):
            loss = model(rows(other).cuda()).square().sum()
            (scaler.scale(loss) if model is twins.model else loss).backward()

        for _ in range(3):
            twins.backward(work)
            scaler.unscale_(twins.optimizer)
            expected = nn.utils.clip_grad_norm_(twins.reference.parameters(), 1)
            torch.testing.assert_close(twins.optimizer.clip_grad_norm(1), expected)
            scaler.step(twins.optimizer)
            scaler.update()
            twins.plain.step()
            twins.compare()

    run_on(route, run)


@every_route
@every_level
def test_a_checkpoint_takes_the_gpu_back_to_an_earlier_step(route, level, tmp_path):
    def run(rank):
        twins = ShardedTwins(level, lambda: Stack().cuda())

        def work(model, other):
            model(rows(other).cuda()).square().sum().backward()

        for _ in range(2):
            saving = isograd.save_async(tmp_path / "checkpoint", twins.model, twins.optimizer)
            work(twins.model, rank)
            twins.optimizer.step()
            saving.wait()
            isograd.load(tmp_path / "checkpoint", twins.model, twins.optimizer)
            twins.backward(work)
            twins.optimizer.step()
            twins.plain.step()
            twins.compare()

    run_on(route, run)


def two_blocks():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(8, 9), nn.Tanh(), nn.Linear(9, 8)) for _ in range(2)]
    return nn.Sequential(*blocks)


def train_in_layout(layout, device, checkpoint):
    """Returns the norms of three clipped steps, in which all ranks have one batch, and saves."""
    model, mse = two_blocks().to(device), nn.functional.mse_loss
    mesh = dist.init_device_mesh(device, (2, 1))
    both, alone = mesh.get_group(0), mesh.get_group(1)
    if layout == "tensor":
        isograd.tensor_parallel(model, {"*.0": "colwise", "*.2": "rowwise"}, both)
    elif layout == "pipeline":
        model = isograd.Pipeline(model, mse, stages=1)
    owners = both if layout == "pipeline" else alone
    optimizer = isograd.ShardedOptimizer(model.parameters(), torch.optim.SGD, owners, lr=0.5)
    if layout == "pipeline":
        model.shard(optimizer, "auto", keep_mb=0)
    else:
        copies = both if layout == "hybrid" else None
        model = isograd.ShardedDataParallel(model, optimizer, "auto", replicate_group=copies)
    norms = []
    for step in range(3):
        x, y = (batch(column, step, (6, 8)).to(device) for column in range(2))
        optimizer.zero_grad()
        model.forward_backward(x, y) if layout == "pipeline" else mse(model(x), y).backward()
        norms.append(float(isograd.clip_grad_norm(model, 0.1)))
        optimizer.step()
    isograd.save(checkpoint, model)
    return norms


@pytest.mark.parametrize("route", ["one GPU", "nccl"])
@pytest.mark.parametrize("layout", ["tensor", "hybrid", "pipeline"])
def test_each_layout_at_level_3_equals_one_cpu_process(route, layout, tmp_path):
    def run(rank):
        norms = train_in_layout(layout, "cuda", tmp_path / "checkpoint")
        reference, saved = two_blocks(), two_blocks()
        optimizer = torch.optim.SGD(reference.parameters(), 0.5)
        for step, norm in enumerate(norms):
            x, y = (batch(column, step, (6, 8)) for column in range(2))
            optimizer.zero_grad()
            nn.functional.mse_loss(reference(x), y).backward()
            expected = nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
            assert norm == pytest.approx(float(expected), rel=1e-4)
            optimizer.step()
        isograd.load(tmp_path / "checkpoint", saved)
        torch.testing.assert_close(saved.state_dict(), reference.state_dict())

    run_on(route, run)


@pytest.mark.parametrize("route", ["one GPU", "nccl"])
def test_tensor_ranks_draw_the_same_dropout(route):
    def run(rank):
        model = two_blocks().cuda()
        model.insert(1, nn.Dropout())
        torch.manual_seed(rank)
        isograd.tensor_parallel(model, {"0.0": "colwise", "0.2": "rowwise"})
        return model(batch(0, 0, (6, 8)).cuda()).detach().cpu()

    first, second = run_on(route, run)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("route", ["one GPU", "nccl"])
def test_verify_passes_a_pipeline(route):
    def make_model():
        return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).cuda()

    def run(rank):
        x, y = (batch(0, step, (6, 8)).cuda() for step in range(2))

        def step(model):
            isograd.Pipeline(model, nn.functional.mse_loss).forward_backward(x, y)

        def loss_of(model, replica):
            return nn.functional.mse_loss(model(x), y)

        assert isograd.verify(make_model, loss_of, step=step, replicas=1).ok

    run_on(route, run)


def test_a_mesh_is_split_from_a_group_that_is_bound_to_a_device():
    def run(rank):
        dist.init_process_group("cpu:isograd,cuda:nccl", device_id=torch.device("cuda", 0))
        mesh = dist.init_device_mesh("cuda", (1, 1))
        for device in ("cpu", "cuda"):
            count = torch.ones(1, device=device)
            dist.all_reduce(count, group=mesh.get_group(1))
            assert count.item() == 1
        dist.new_group(pg_options=dist.ProcessGroupNCCL.Options(is_high_priority_stream=True))

    run_ranks(1, run, backend=None, environment={"NCCL_SOCKET_IFNAME": "lo"})
