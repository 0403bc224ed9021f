"""Gradients and weights that lie in shared memory behave as any other tensors."""

import copy
import io
import os
import signal
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn, optim

import isograd
from ranks import run_ranks

WIDTH = 300
every_level = pytest.mark.parametrize("level", [0, 1, 2, 3])


def is_in_shared_memory(tensor, fraction=0.5):
    """Whether isograd's file holds the byte at that fraction of the tensor."""
    address = tensor.data_ptr() + int(fraction * tensor.nbytes)
    for line in Path("/proc/self/maps").read_text().splitlines():
        begin, end = (int(bound, 16) for bound in line.split()[0].split("-"))
        if begin <= address < end:
            return "memfd:isograd" in line
    raise AssertionError("The tensor has no memory.")


def linear_layers():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3)))


def wide_layers():
    """A rank's share of these is divided among its threads."""
    return nn.Sequential(nn.Linear(WIDTH, 1000), nn.Linear(1000, WIDTH))


def convolutions():
    layers = [nn.Unflatten(1, (12, 5, 5)), nn.Conv2d(12, 96, 1)]
    layers += [nn.Conv2d(96, 96, 3, padding=1) for _ in range(2)]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


class Training:
    def __init__(self, rank, level, factory=linear_layers):
        torch.manual_seed(0)
        self.rank, self.module = rank, factory()
        parameters = self.module.parameters()
        if level == 0:
            self.optimizer = optim.AdamW(parameters)
        else:
            self.optimizer = isograd.ShardedOptimizer(parameters, optim.AdamW)
        if level < 2:
            self.model = isograd.DistributedDataParallel(self.module)
        else:
            units = self.module.children() if level == 3 else ()
            self.model = isograd.ShardedDataParallel(self.module, self.optimizer, units)
        self.steps = 0

    def backward(self):
        self.steps += 1
        random = torch.Generator().manual_seed(10 * self.steps + self.rank)
        self.optimizer.zero_grad()
        self.model(torch.randn(4, WIDTH, generator=random)).square().mean().backward()

    def train(self, steps=3):
        for _ in range(steps):
            self.backward()
            self.optimizer.step()
        return self

    def weights(self):
        return [tensor.clone() for tensor in self.module.state_dict().values()]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("pool", ["0", "1"])
def test_the_setting_decides_where_gradients_and_weights_lie(pool):
    def run(rank):
        training = Training(rank, 2)
        weight, seen = training.module[1].weight, []
        weight.register_hook(lambda gradient: seen.append(is_in_shared_memory(gradient)))
        address = weight.data_ptr()
        training.train()
        assert weight.data_ptr() == address
        assert not is_in_shared_memory(weight, 0.75 - rank / 2)
        assert is_in_shared_memory(weight, 0.25 + rank / 2) == (pool == "1")
        assert seen == [pool == "1"] * 3

        training = Training(rank, 3)
        training.module[1].register_forward_pre_hook(
            lambda layer, _: seen.append(is_in_shared_memory(layer.weight))
        )
        training.train(1)
        assert seen == [pool == "1"] * 4

    run_ranks(2, run, environment={"ISOGRAD_POOL": pool})


def test_a_large_whole_gradient_is_reduced_where_autograd_has_put_it():
    def run(rank):
        training = Training(rank, 0).train()
        weight, seen = training.module[1].weight, []
        weight.register_hook(lambda gradient: seen.append(gradient.data_ptr()))
        training.backward()
        assert seen == [weight.grad.data_ptr()]

    run_ranks(2, run)


@every_level
@pytest.mark.parametrize("factory", [linear_layers, convolutions, wide_layers])
def test_the_bits_do_not_depend_on_which_ranks_have_a_pool(level, factory):
    def weights_with(pools):
        def run(rank):
            torch.set_num_threads(2 if factory is wide_layers else 1)
            os.environ["ISOGRAD_POOL"] = pools[rank]
            isograd.init()
            return Training(rank, level, factory).train(4).weights()

        return run_ranks(3, run, backend=None)

    staged = weights_with("000")
    assert_same_bits(staged, staged[:1] * 3)
    assert_same_bits(weights_with("111"), staged)
    assert_same_bits(weights_with("101"), staged)


@every_level
def test_held_gradients_keep_their_values_and_the_pool_stays_bounded(level):
    def run(rank):
        training, held = Training(rank, level), []
        hook = training.module[1].weight.register_hook(lambda g: held.append((g, g.clone())))
        training.train(20)
        hook.remove()
        assert_same_bits(*zip(*held, strict=True))
        assert 0 < sum(is_in_shared_memory(gradient) for gradient, _ in held) <= 5
        assert_same_bits(training.weights(), Training(rank, level).train(20).weights())

    run_ranks(2, run)


@pytest.mark.parametrize("level", [0, 1, 2])
def test_such_tensors_can_be_saved_copied_shared_and_converted(level):
    def run(rank):
        training, twin = Training(rank, level).train(), Training(rank, level).train()
        module = training.module
        tensors = module.state_dict() | ({"grad": module[1].weight.grad} if level < 2 else {})
        expected = copy.deepcopy(tensors)
        torch.save(tensors, file := io.BytesIO())
        assert file.tell() < 1.1 * sum(tensor.nbytes for tensor in tensors.values())
        assert_same_bits(torch.load(io.BytesIO(file.getvalue())), expected)
        assert_same_bits(safetensors.torch.load(safetensors.torch.save(tensors)), expected)

        array = module[0].weight.detach().numpy()
        assert not module[1].weight.is_shared()
        module[1].weight.share_memory_()
        module[2].to(torch.float64).to(torch.float32)
        assert_same_bits(training.train().weights(), twin.train().weights())
        assert module[1].weight.is_shared()
        assert_same_bits(torch.from_numpy(array), module[0].weight)

    run_ranks(2, run)


@pytest.mark.parametrize("level", [0, 1, 2])
def test_a_forked_child_has_its_own_copy(level):
    def run(rank):
        training = Training(rank, level).train()
        tensors = [each.detach() for each in training.module.parameters()]
        tensors += [each.grad for each in training.module.parameters() if level < 2]
        at_fork = [tensor.clone() for tensor in tensors]
        parent_has_changed, change_is_over = os.pipe()
        if (child := os.fork()) == 0:
            os.read(parent_has_changed, 1)
            has_old_values = all(map(torch.equal, tensors, at_fork))
            for tensor in tensors:
                tensor.fill_(7)
            del tensor, tensors, training
            os._exit(0 if has_old_values else 1)
        for tensor in tensors:
            tensor.neg_()
        os.write(change_is_over, b"x")
        assert os.waitpid(child, 0)[1] == 0
        assert_same_bits([tensor.neg_() for tensor in tensors], at_fork)
        assert_same_bits(training.train().weights(), Training(rank, level).train(6).weights())

    run_ranks(2, run)


def test_the_profiler_sees_the_same_allocations_of_gradients():
    def run(rank):
        training = Training(rank, 2).train()
        with torch.profiler.profile(profile_memory=True) as profile:
            training.train(1)
        events = profile.profiler.kineto_results.events()
        sizes = [event.nbytes() for event in events if event.name() == "[memory]"]
        return sizes.count(4 * WIDTH**2), sizes.count(-4 * WIDTH**2)

    for pool in "01":
        assert run_ranks(2, run, environment={"ISOGRAD_POOL": pool}) == [(3, 3)] * 2


def test_freed_weights_become_private_memory_again():
    def run(rank):
        training = Training(rank, 2).train()
        weight = training.module[1].weight
        assert is_in_shared_memory(weight, 0.25 + rank / 2)
        for parameter in training.module.parameters():
            parameter.data = parameter.detach().clone()
        training.train(1)
        fresh = [torch.ones(WIDTH, WIDTH) for _ in range(20)]
        assert not any(is_in_shared_memory(each, 0.25 + rank / 2) for each in fresh)
        assert_same_bits(training.train().weights(), Training(rank, 2).train(7).weights())

    run_ranks(2, run)


@every_level
def test_a_peer_that_dies_with_its_tensors_in_use_gives_an_error(level):
    def run(rank):
        training = Training(rank, level).train()
        if rank == 1:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_REAL, 0.05)
        with pytest.raises(isograd.PeerError, match="Rank 1"):
            training.train(10**6)

    run_ranks(2, run, may_die=[1], destroy=False)
