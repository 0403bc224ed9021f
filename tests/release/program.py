"""Uses the whole Python interface of release 0.1. FOLDER must be empty, and an absolute path.

isograd run -n 3 python program.py FOLDER
"""

import contextlib
import functools
import math
import re
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.functional import mse_loss
from torch.optim import SGD, AdamW

import isograd
from isograd import dist_autograd, fairscale, rpc

RANKS = 3
ADAMW = {"lr": 0.1, "eps": 1e-2}


def expect_close(actual, wanted):
    torch.testing.assert_close(actual, wanted, rtol=1e-6, atol=1e-9, check_dtype=False)


@contextlib.contextmanager
def raises(kind):
    try:
        yield
    except kind:
        return
    raise AssertionError(f"No {kind.__name__} was raised.")


def make_model(seed=0):
    torch.manual_seed(seed)
    layers = nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)
    return nn.Sequential(*layers).double()


def batch_of(index, rows=6):
    """Inputs and targets that differ between batches and between elements."""
    squares = torch.arange(rows * 4, dtype=torch.float64).square().view(rows, 4)
    return (squares + index).sin(), (squares + index + 100).sin()


def loss_of(model, index, rows=6):
    inputs, targets = batch_of(index, rows)
    return mse_loss(model(inputs), targets)


def backward_alone(model, first=0, ranks=RANKS):
    """One process's backward pass for a step in which rank r has the batch `first + r`."""
    loss = sum(loss_of(model, first + rank) for rank in range(ranks)) / ranks
    loss.backward()
    return loss.detach()


def weights(model):
    return {name: each.detach() for name, each in model.named_parameters()}


def gradients(model):
    return {name: each.grad for name, each in model.named_parameters()}


def check_backend(rank):
    total = torch.tensor([1.0, 10.0]) * (rank + 1)
    dist.all_reduce(total, group=dist.new_group(backend="isograd"))
    expect_close(total, torch.tensor([6.0, 60.0]))
    assert re.match(r"\d+\.\d+\.\d+", isograd.__version__)
    assert Path(isograd.cmake_prefix_path).is_absolute()


def check_data_parallel(rank, world):
    alone = make_model()
    model = isograd.DistributedDataParallel(
        make_model(rank),
        device_ids=None,
        output_device=None,
        dim=0,
        broadcast_buffers=True,
        init_sync=True,
        process_group=world,
        bucket_cap_mb=1e-4,
        find_unused_parameters=True,
        gradient_as_bucket_view=False,
        static_graph=False,
        check_drift=True,
        check_finite=True,
    )
    assert isinstance(model, nn.parallel.DistributedDataParallel)

    def fail(gradient):
        raise ArithmeticError

    inputs = batch_of(rank)[0].requires_grad_()
    if rank == 1:
        inputs.register_hook(fail)
    with raises(ArithmeticError if rank == 1 else isograd.StepAbortedError):
        model(inputs).sum().backward()

    # Rank r has two batches of r + 1 rows.
    for index in range(2):
        with model.no_sync() if index == 0 else contextlib.nullcontext():
            model.count_samples(rank + 1)
            (loss_of(model, index, rank + 1) * (rank + 1)).backward()
        sum(loss_of(alone, index, rows) * rows / 12 for rows in (1, 2, 3)).backward()
    expect_close(gradients(model.module), gradients(alone))


def check_hook(rank):
    def sums(group, bucket):
        work = dist.all_reduce(bucket.buffer(), group=group, async_op=True)
        return work.get_future().then(lambda done: done.value()[0])

    model, alone = isograd.DistributedDataParallel(make_model()), make_model()
    model.register_comm_hook(dist.group.WORLD, sums)
    (loss_of(model, rank) / RANKS).backward()
    backward_alone(alone)
    expect_close(gradients(model.module), gradients(alone))


def check_join(rank):
    """Rank r has 3 - r batches."""
    module, alone = make_model(), make_model()
    optimizer = isograd.ShardedOptimizer(module.parameters(), SGD, lr=0.5)
    model = isograd.ShardedDataParallel(module, optimizer)
    with Join([model, optimizer], divide_by_initial_world_size=False):
        for step in range(RANKS - rank):
            optimizer.zero_grad()
            loss_of(model, step * RANKS + rank).backward()
            optimizer.step()
    for step in range(RANKS):
        alone.zero_grad()
        backward_alone(alone, step * RANKS, RANKS - step)
        SGD(alone.parameters(), lr=0.5).step()
    expect_close(weights(module), weights(alone))


def check_sampler(rank, world):
    ordered = isograd.DistributedSampler(range(10), shuffle=False)
    assert list(ordered) == list(range(rank, 10, RANKS))
    assert len(ordered) == (4 if rank == 0 else 3)

    sampler = isograd.DistributedSampler(range(100), shuffle=True, seed=5, process_group=world)
    first = list(sampler)
    assert list(sampler) == first
    sampler.set_epoch(1)
    assert list(sampler) != first
    uses = torch.tensor(list(sampler)).bincount(minlength=100)
    dist.all_reduce(uses)
    assert uses.tolist() == [1] * 100


def check_batch_norm(rank, world):
    def own(tensor):
        return tensor.detach().split([1, 2, 3])[rank]

    inputs, targets = batch_of(0)
    alone = nn.BatchNorm1d(4, momentum=0.3).double()
    wanted = alone(inputs.requires_grad_())
    (wanted * targets).sum().backward()

    made = isograd.SyncBatchNorm(4, momentum=0.3, process_group=world)
    converted = isograd.SyncBatchNorm.convert_sync_batchnorm(nn.BatchNorm1d(4, momentum=0.3), world)
    for norm in (made.double(), converted.double()):
        assert isinstance(norm, isograd.SyncBatchNorm)
        part = own(inputs).requires_grad_()
        output = norm(part)
        (output * own(targets)).sum().backward()
        expect_close([output, part.grad], [own(wanted), own(inputs.grad)])
        expect_close(norm.running_var, alone.running_var)


def train_both(rank, model, optimizer, alone, plain, steps):
    for step in steps:
        optimizer.zero_grad()
        plain.zero_grad()
        loss_of(model, step * RANKS + rank).backward()
        backward_alone(alone, step * RANKS)
        largest = nn.utils.clip_grad_norm_(alone.parameters(), math.inf, math.inf)
        expect_close(optimizer.clip_grad_norm(max_norm=math.inf, norm_type=math.inf), largest)
        norm = nn.utils.clip_grad_norm_(alone.parameters(), 0.1)
        expect_close(optimizer.clip_grad_norm(0.1), norm)
        optimizer.step()
        plain.step()


def check_sharding_and_checkpoints(rank, world, folder):
    """Trains at level 1, and resumes at level 3 from the meta device."""
    module, alone = make_model(rank), make_model()
    plain = AdamW(alone.parameters(), **ADAMW)
    model = isograd.DistributedDataParallel(module)
    optimizer = isograd.ShardedOptimizer(
        params=module.parameters(), optimizer_class=AdamW, process_group=world, **ADAMW
    )
    train_both(rank, model, optimizer, alone, plain, range(2))
    optimizer.consolidate_state_dict(to=None)
    expect_close(optimizer.state_dict()["state"], plain.state_dict()["state"])
    optimizer.load_state_dict(plain.state_dict())
    path = folder / "sharded"
    isograd.save(path, model, optimizer, {"step": 2}, rank_state=10 * rank, process_group=world)

    def initialize(layer):
        for parameter in layer.parameters(recurse=False):
            nn.init.constant_(parameter, 0.5)

    with torch.device("meta"):
        module = make_model()
    optimizer = isograd.ShardedOptimizer(module.parameters(), AdamW, **ADAMW)
    model = isograd.ShardedDataParallel(
        module,
        optimizer,
        shard_parameters=[module[0], module[2]],
        broadcast_buffers=True,
        init_sync=True,
        bucket_cap_mb=1e-4,
        device="cpu",
        initialize=initialize,
        check_drift=True,
        check_finite=True,
    )
    with model.gathered(module[2]):
        expect_close(module[2].bias.detach(), torch.full((4,), 0.5))
    assert isograd.load(path, model, optimizer, process_group=world) == {"step": 2}
    assert isograd.load_rank_states(path) == [0, 10, 20]
    train_both(rank, model, optimizer, alone, plain, range(2, 4))

    optimizer.zero_grad()
    plain.zero_grad()
    model.count_samples(2)
    (2 * loss_of(model, rank)).backward()
    backward_alone(alone)
    optimizer.step()
    plain.step()
    with model.gathered():
        expect_close(weights(module), weights(alone))
    with raises(isograd.UsageError):
        isograd.load(folder / "absent")


def check_fairscale(rank, world):
    module, alone = make_model(rank), make_model()
    module.register_buffer("mark", torch.zeros(()))
    plain = SGD(alone.parameters(), lr=0.5, momentum=0.9)
    optimizer = fairscale.OSS(
        params=module.parameters(),
        optim=SGD,
        group=world,
        broadcast_buffer_size=-1,
        broadcast_fp16=False,
        force_broadcast_object=False,
        lr=0.5,
        momentum=0.9,
    )
    model = fairscale.ShardedDataParallel(
        module=module,
        sharded_optimizer=optimizer,
        process_group=world,
        broadcast_buffers=True,
        sync_models_at_startup=True,
        reduce_buffer_size=2**23,
        auto_refresh_trainable=True,
        reduce_fp16=False,
        warn_on_trainable_params_changed=True,
        check_drift=True,
        check_finite=True,
    )
    train_both(rank, model, optimizer, alone, plain, range(2))
    optimizer.refresh_trainable()
    model.refresh_trainable()

    model.zero_grad()
    plain.zero_grad()
    with model.no_sync():
        loss_of(model, rank).backward()
    model.reduce()
    backward_alone(alone)
    optimizer.step()
    plain.step()
    expect_close(weights(module), weights(alone))

    optimizer.consolidate_state_dict(recipient_rank=1)
    if rank == 1:
        expect_close(optimizer.state_dict()["state"], plain.state_dict()["state"])
    parts = optimizer.partition_parameters()
    assert len(parts) == RANKS
    assert {each for part in parts for each in part[0]["params"]} == set(module.parameters())
    module.mark.fill_(rank + 5)
    model.sync_buffers(blocking=True)
    assert module.mark == 5


def check_calls_of(pipeline, alone):
    inputs, targets = batch_of(pipeline.replica)
    loss = backward_alone(alone, ranks=pipeline.replicas)
    backward_alone(alone, ranks=pipeline.replicas)
    expect_close(pipeline.forward_backward(inputs, targets, loss_scale=2), loss)
    norm = nn.utils.clip_grad_norm_(alone.parameters(), 0.1, 1)
    expect_close(pipeline.clip_grad_norm(0.1, norm_type=1), norm)
    own = gradients(pipeline)
    expect_close(own, {name: gradients(alone)[name] for name in own})
    expect_close(pipeline.evaluate(inputs, targets), loss)
    is_last = pipeline.stage == pipeline.stages - 1
    expect_close(pipeline(inputs), alone(inputs) if is_last else None)


class Residual(nn.Module):
    """Its first and last layers have one weight."""

    def __init__(self):
        super().__init__()
        self.first, _, self.second, _, self.third = make_model()
        self.third.weight = self.first.weight

    def forward(self, x):
        hidden = self.first(x)
        return self.third(self.second(hidden).tanh() + hidden)


def check_pipelines(rank, world, folder):
    pipeline = isograd.Pipeline(make_model(), mse_loss, balance=[2, 2, 1])
    assert (pipeline.stage, pipeline.stages, pipeline.replica) == (rank, RANKS, 0)
    assert list(pipeline.state_dict()) == [f"{2 * rank}.weight", f"{2 * rank}.bias"]
    check_calls_of(pipeline, make_model())
    isograd.save(folder / "pipeline", pipeline)
    unsplit = make_model(1)
    isograd.load(folder / "pipeline", unsplit)
    expect_close(weights(unsplit), weights(make_model()))

    def summed(outputs, targets):
        return (outputs - targets).square().sum(), outputs.numel()

    pipeline = isograd.Pipeline(
        model=make_model(rank),
        loss_fn=summed,
        stages=1,
        microbatches=4,
        schedule="interleaved",
        chunks=2,
        reduction="sum",
        recompute=True,
        device="cpu",
        bucket_cap_mb=1e-4,
        process_group=world,
        check_drift=False,
        check_finite=False,
    )
    assert (pipeline.replica, pipeline.replicas, pipeline.data_group.size()) == (rank, RANKS, RANKS)
    check_calls_of(pipeline, make_model())

    for shared, schedule in (("replicate", "1f1b"), ("transmit", "gpipe")):
        pipeline = isograd.Pipeline(
            Residual(), mse_loss, split_at=["second", "third"], shared=shared, schedule=schedule
        )
        assert len(list(pipeline.parameters())) == (1 if (shared, rank) == ("transmit", 2) else 2)
        check_calls_of(pipeline, Residual())


def check_verify(rank, world):
    right = isograd.verify(make_model, loss_of, wrap=isograd.DistributedDataParallel)
    assert isinstance(right, isograd.Verification)
    assert (bool(right), right.ok, right.without_dropout) == (True, True, False)

    def sums(model):
        loss_of(model, rank).backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)

    wrong = isograd.verify(
        make_model=make_model,
        loss=loss_of,
        step=sums,
        optimizer=functools.partial(SGD, lr=0.5),
        replicas=RANKS,
        tolerance=1e-9,
        process_group=world,
    )
    assert not wrong and not wrong.ok and "0.weight" in wrong.summary
    first, last = wrong.differences[0], wrong.differences[-1]
    assert isinstance(first, isograd.Difference)
    assert (first.name, first.of, first.cause) == ("0.weight", "gradient", "summed")
    assert first.ranks == [0, 1, 2] and first.name in first.message
    expect_close(first.error, 2.0)
    assert (last.of, last.cause) == ("weight", "gradient")


def worker_name():
    return rpc.get_worker_info().name


def fail_with_local_class():
    class LocalError(Exception):
        pass

    raise LocalError


@rpc.functions.async_execution
def add_elsewhere(to, x):
    return rpc.rpc_async(to, torch.add, (x, 1))


def make_weight():
    return batch_of(0)[0].requires_grad_()


def check_remote_calls(peer):
    x = batch_of(1)[0]
    assert rpc.rpc_sync(peer, worker_name) == peer.name
    expect_close(rpc.rpc_sync(peer.name, torch.add, args=(x, x), kwargs={"alpha": 2}), 3 * x)
    expect_close(rpc.rpc_async(peer.id, add_elsewhere, ("worker0", x), timeout=60).wait(), x + 1)
    with raises(ValueError):
        rpc.rpc_sync(peer, int, ("no number",))
    with raises(rpc.RemoteError):
        rpc.rpc_sync(peer, fail_with_local_class)

    there = rpc.remote(to=peer, func=torch.mul, args=(x,), kwargs={"other": 3}, timeout=60)
    expect_close(there.to_here(timeout=60), 3 * x)
    assert (there.owner(), there.owner_name()) == (peer, peer.name)
    # The confirmation is a message of its own, which may come after the value.
    deadline = time.monotonic() + 60
    while not there.confirmed_by_owner() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert there.confirmed_by_owner() and not there.is_owner()
    expect_close(there.rpc_sync().sum(), 3 * x.sum())
    expect_close(there.rpc_async().neg().wait(), -3 * x)
    expect_close(there.remote().add(1).to_here(), 3 * x + 1)
    here = rpc.RRef(x, type_hint=torch.Tensor)
    assert here.is_owner() and here.local_value() is x


def check_remote_gradients(peer):
    weight, x = rpc.remote(peer, make_weight), batch_of(1)[0].requires_grad_()
    optimizer = isograd.DistributedOptimizer(SGD, [weight], lr=0.25)
    with dist_autograd.context() as context_id:
        loss = (rpc.rpc_sync(peer, torch.mul, (x, 3)) * weight.to_here()).sum()
        dist_autograd.backward(context_id, roots=[loss], retain_graph=True)
        rpc.RRef(loss).backward(context_id)
        expect_close(dist_autograd.get_gradients(context_id)[x], 6 * make_weight())
        optimizer.step(context_id)
    expect_close(weight.to_here(), make_weight() - 0.25 * 6 * x)


def check_rpc(rank, folder):
    assert rpc.is_available() and dist_autograd.is_available()
    peer_name = f"worker{(rank + 1) % RANKS}"
    options = rpc.TensorPipeRpcBackendOptions(
        num_worker_threads=2,
        rpc_timeout=120,
        init_method=f"file://{folder}/rpc",
        device_maps={},
        devices=[],
    )
    options.set_device_map(peer_name, {"cpu": "cpu"})
    options.set_devices(["cpu"])
    assert options.device_maps == {peer_name: {torch.device("cpu"): torch.device("cpu")}}
    rpc.init_rpc(f"worker{rank}", rpc.BackendType.TENSORPIPE, rank, RANKS, options)
    peer = rpc.get_worker_info(worker_name=peer_name)
    assert isinstance(peer, rpc.WorkerInfo) and peer.id == (rank + 1) % RANKS
    check_remote_calls(peer)
    check_remote_gradients(peer)
    rpc.shutdown(graceful=True, timeout=120)


def check_jobs(rank, folder):
    """The arguments of init, and the errors that end a job."""
    with raises(isograd.TimeoutError):
        isograd.init(
            f"file://{folder}/{rank}", rank=0, world_size=2, timeout=timedelta(seconds=0.1)
        )

    place = {"rank": RANKS - 1 - rank, "world_size": RANKS}
    world = isograd.init(f"file://{folder}/mismatch", **place, exact=True)
    assert world.rank() == place["rank"]
    with raises(isograd.MismatchError):
        dist.all_reduce(torch.ones(rank + 1))
    with raises(isograd.Error):
        dist.all_reduce(torch.ones(1))
    dist.destroy_process_group()

    isograd.init(address=f"file://{folder}/peer", **place, timeout=timedelta(minutes=2))
    if rank == 0:
        with raises(isograd.PeerError):
            dist.recv(torch.ones(1), src=1)
    dist.destroy_process_group()


def main(folder):
    world = isograd.init()
    rank = world.rank()
    assert world.size() == RANKS
    check_backend(rank)
    check_data_parallel(rank, world)
    check_hook(rank)
    check_join(rank)
    check_sampler(rank, world)
    check_batch_norm(rank, world)
    check_sharding_and_checkpoints(rank, world, folder)
    check_fairscale(rank, world)
    check_pipelines(rank, world, folder)
    check_verify(rank, world)
    check_rpc(rank, folder)
    dist.destroy_process_group()
    check_jobs(rank, folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
