"""What passes into, between and out of a pipeline's stages, and what a pipeline leaves behind."""

import collections
import dataclasses
import gc
import mmap
import os
import resource
import time
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

import isograd
from isograd import _packing
from isograd._outputs import replace_in, tensors_in
from ranks import run_ranks
from twins import batch

mse = nn.functional.mse_loss
limits_memory = pytest.mark.skipif(
    "asan" in Path("/proc/self/maps").read_text(), reason="AddressSanitizer dies at the limit."
)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: torch.Tensor
    note: str = "kept"


class Slotted:
    __slots__ = ("__x", "unset")

    def __init__(self, x):
        self.__x = x

    @property
    def x(self):
        return self.__x


class Cyclic:
    def __init__(self, x):
        self.held, self.parts = x, [self]

    @property
    def x(self):
        return self.parts[0].held


class Table(dict):
    pass


class Row(list):
    pass


# How to put a tensor into each kind of holder, and how to take it out.
HOLDERS = [
    (Frozen, lambda held: held.x),
    (Slotted, lambda held: held.x),
    (Cyclic, lambda held: held.x),
    (lambda x: types.SimpleNamespace(a=[{"b": Frozen(x)}]), lambda held: held.a[0]["b"].x),
    (lambda x: collections.UserDict(x=x), lambda held: held["x"]),
    (lambda x: Table(x=Row([x])), lambda held: held["x"][0]),
    (lambda x: collections.deque([x, x]), lambda held: held[1]),
    (lambda x: frozenset([x]), lambda held: next(iter(held))),
    (lambda x: torch.distributions.Normal(x, 1.0), lambda held: held.mean),
]


def chain(*functions):
    """A linear layer between each two functions."""
    torch.manual_seed(0)
    layers = [layer for each in functions for layer in (Apply(each), nn.Linear(4, 4))]
    return nn.Sequential(*layers[:-1])


def expect_gradients(pipeline, reference):
    for name, parameter in pipeline.named_parameters():
        torch.testing.assert_close(parameter.grad, reference.get_parameter(name).grad)


@pytest.mark.parametrize(("put", "take"), HOLDERS)
def test_a_tensor_is_found_and_replaced_in_a_copy(put, take):
    old, new = torch.zeros(2), torch.ones(2)
    held = put(old)
    assert any(each is old or each._base is old for each in tensors_in(held))
    assert take(replace_in(held, torch.is_tensor, lambda tensor: new)) is new
    assert not take(held).any()


def test_modules_are_not_looked_into_and_what_cannot_be_copied_is_refused():
    class Single(Cyclic):
        def __copy__(self):
            return self

    held = types.SimpleNamespace(model=nn.Linear(1, 1))
    assert not list(tensors_in(held))
    assert replace_in([held], torch.is_tensor, torch.clone)[0] is held
    with pytest.raises(isograd.UsageError, match="Single holds tensors"):
        replace_in(Single(torch.ones(1)), torch.is_tensor, torch.clone)


def test_tensors_in_any_object_are_split_and_get_gradients():
    x, y = batch(0, 0, (5, 4)), batch(1, 0, (5, 4))

    def check(put, take):
        def model():
            return chain(take, lambda hidden: put(hidden * 2), put)

        def loss(output, targets):
            return mse(take(output), take(targets))

        ours, reference = (
            nn.Sequential(*each[:3], Apply(take), *each[3:]) for each in (model(), model())
        )
        pipeline = isograd.Pipeline(ours, loss, 2, 3, balance=[3, 3], recompute=True)
        pipeline.forward_backward(put(x), put(y))
        loss(reference(put(x)), put(y)).backward()
        expect_gradients(pipeline, reference)
        output = pipeline(put(x))
        if pipeline.stage == 1:
            torch.testing.assert_close(take(output), take(reference(put(x))))

    def run(rank):
        for holder in HOLDERS:
            check(*holder)

    run_ranks(2, run)


def test_the_data_parallel_wrappers_find_tensors_in_any_object():
    class Policy(nn.Linear):
        def forward(self, x):
            return types.SimpleNamespace(mean=super().forward(x), spread=Slotted(self.bias))

    def loss(model, rank):
        output = model(batch(rank, 0, (3, 4)).requires_grad_())
        return (output.mean * output.spread.x).square().mean()

    def run(rank):
        torch.manual_seed(0)
        module, reference = Policy(4, 4), Policy(4, 4)
        reference.load_state_dict(module.state_dict())
        optimizer = isograd.ShardedOptimizer(module.parameters(), optim.SGD, lr=1)
        model = isograd.ShardedDataParallel(module, optimizer, [module])
        loss(model, rank).backward()
        optimizer.step()
        ((loss(reference, 0) + loss(reference, 1)) / 2).backward()
        optim.SGD(reference.parameters(), lr=1).step()
        torch.testing.assert_close(module.state_dict(), reference.state_dict())

        # Rank 1's backward reaches no parameter, so only the output shows that it has run.
        linear = nn.Linear(4, 4)
        branch = Apply(lambda x: Slotted(x * 2 if rank else linear(x)))
        branch.linear = linear
        model = isograd.DistributedDataParallel(branch)
        model(torch.ones(4, requires_grad=True)).x.sum().backward()
        assert linear.bias.grad.tolist() == [0.5] * 4

    run_ranks(2, run)


def test_each_micro_batch_gets_all_of_a_whole_value():
    x, mixing, weights = batch(0, 0, (4, 4)), batch(1, 0, (4, 4)), batch(2, 0, (1, 4))

    def model():
        return chain(lambda inputs: inputs[0] @ inputs[1].x.mul_(2), torch.tanh, torch.tanh)

    def loss(output, targets):
        return mse(output * targets.x["weights"], targets.x["rows"])

    def run(rank):
        pipeline, reference = isograd.Pipeline(model(), loss, 2, 2), model()
        inputs = x, isograd.Whole(Frozen(mixing))
        with pytest.raises(isograd.UsageError, match=r"4 and 1 rows\. Wrap a tensor in Whole"):
            pipeline.forward_backward(inputs, Frozen({"rows": x, "weights": weights}))
        pipeline.forward_backward(inputs, Frozen({"rows": x, "weights": isograd.Whole(weights)}))
        loss(reference((x, Frozen(mixing))), Frozen({"rows": x, "weights": weights})).backward()
        expect_gradients(pipeline, reference)

    run_ranks(2, run)


def test_stages_with_different_batches_draw_one_warning(tmp_path):
    def run(rank):
        log = tmp_path / str(rank)
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
        pipeline = isograd.Pipeline(chain(torch.tanh, torch.tanh, torch.tanh), mse, 2)
        x = batch(pipeline.replica, 0, (4, 4))
        # Equal values in another layout are the same batch.
        pipeline.forward_backward(x.T.contiguous().T if pipeline.stage else x, x)
        assert log.read_text() == ""
        for _ in range(3):
            pipeline.forward_backward(x, x.flip(0) if rank == 3 else x)
        (line,) = log.read_text().splitlines()
        assert "Rank 1 and rank 3" in line
        assert "different batches" in line

    run_ranks(4, run)


def test_a_stage_with_no_gradients_follows_the_loss_scale():
    x = batch(0, 0, (4, 4))

    def train(parameters, make_optimizer, backward):
        optimizer = make_optimizer([{"params": list(parameters)}])
        scaler = torch.amp.GradScaler("cpu", init_scale=8, growth_interval=2)
        scales = []
        for step in range(4):
            optimizer.zero_grad()
            for targets in x * (torch.inf if step == 1 else 1), x:
                backward(targets, scaler.scale(torch.ones(())))
            if step % 2:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert scales == [8, 4, 4, 8]

    def model():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4), nn.Tanh())

    def plain(groups):
        return optim.SGD(groups, lr=0.5)

    def run(rank):
        reference = model()
        train(reference.parameters(), plain, lambda y, k: (mse(reference(x), y) * k).backward())

        def check(sharded):
            pipeline = isograd.Pipeline(model(), mse)

            def shard(groups):
                return isograd.ShardedOptimizer(groups, optim.SGD, pipeline.data_group, lr=0.5)

            train(
                pipeline.parameters(),
                shard if sharded else plain,
                lambda y, scale: pipeline.forward_backward(x, y, scale),
            )
            for name, parameter in pipeline.named_parameters():
                torch.testing.assert_close(parameter, reference.get_parameter(name))

        check(sharded=False)
        check(sharded=True)
        # Any other optimizer with no gradients is still torch's error.
        with pytest.raises(AssertionError, match="No inf checks"):
            train(model().parameters(), plain, lambda y, scale: None)

    run_ranks(3, run)


@limits_memory
@pytest.mark.parametrize("transport", ["auto", "gloo"])
def test_no_memory_for_a_message_aborts_only_the_call(transport):
    x = batch(0, 0, (2, 4))

    def model(ballast):
        def load(hidden):
            return hidden, ballast[0]

        def unload(pair):
            assert pair[1][-1] == 7
            return pair[0]

        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 4), Apply(load), Apply(unload), nn.Linear(4, 4))

    def run(rank):
        small = torch.tensor([7], dtype=torch.uint8)
        # More than the spare room of any of malloc's arenas, and not a whole number of pieces.
        large = torch.zeros(1 if rank else 130 << 20, dtype=torch.uint8)
        large[-1] = 7
        ballast = [small]
        pipeline, reference = isograd.Pipeline(model(ballast), mse, balance=[2, 2]), model([small])
        pipeline.forward_backward(x, x)
        limits = resource.getrlimit(resource.RLIMIT_AS)
        for short, ballast[0] in (1, large), (0, small.expand(130 << 20)):
            if rank == short:
                size = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
                resource.setrlimit(resource.RLIMIT_AS, (size + (100 << 20), limits[1]))
            with pytest.raises(isograd.StepAbortedError, match=rf"Stage {short} .*allocate memory"):
                pipeline.forward_backward(x, x)
            resource.setrlimit(resource.RLIMIT_AS, limits)
        ballast[0] = large
        pipeline.forward_backward(x, x)
        (2 * mse(reference(x), x)).backward()
        expect_gradients(pipeline, reference)

    run_ranks(2, run, environment={"ISOGRAD_TRANSPORT": transport})


@limits_memory
def test_an_early_message_with_no_memory_waits_for_its_receive():
    def run(rank):
        sent, received = (torch.full([70 << 20], rank, dtype=torch.uint8) for _ in range(2))
        # The first exchange makes the rings and the thread that serves them.
        for size in 8 << 20, len(sent):
            send = dist.isend(sent[:size], 1 - rank)
            if rank == 0:
                send.wait()
            else:
                time.sleep(0.1)
            dist.recv(received[:size], 1 - rank)
            send.wait()
            if rank == 1:
                pages = int(Path("/proc/self/statm").read_text().split()[0])
                resource.setrlimit(resource.RLIMIT_AS, (pages * mmap.PAGESIZE + (16 << 20), -1))
            dist.barrier()
        assert received[-1] == 1 - rank

    run_ranks(2, run)


def test_pipelines_share_their_data_group_and_see_through_a_frozen_collector():
    def run(rank):
        def data_group():
            return isograd.Pipeline([nn.Tanh(), nn.Tanh()], mse).data_group

        first = data_group()
        assert data_group() is first
        dist.destroy_process_group(first)
        dist.barrier(data_group())

        hidden = nn.Linear(2, 2)
        gc.freeze()
        isograd.Pipeline([lambda: nn.Linear(2, 2)] * 2, mse)
        with pytest.raises(isograd.UsageError, match="has not made"):
            isograd.Pipeline([lambda: hidden] * 2, mse)

    run_ranks(2, run)


class Mask(torch.Tensor):
    pass


def test_the_values_of_a_tensor_subclass_travel_as_a_tensor():
    mask = torch.arange(3.0).as_subclass(Mask)
    mask.meaning = "padding"
    message = _packing.pack((mask,))
    # The executor moves the message's tensors to the device of the receiving stage.
    (received,) = _packing.unpack([message[0] * 2, *message[1:]])
    assert (type(received), received.meaning, received.tolist()) == (Mask, "padding", [0, 2, 4])
