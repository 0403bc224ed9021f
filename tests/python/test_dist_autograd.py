"""Distributed autograd and its optimizer, and the parameter-server examples."""

import copy
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import parameter_server
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import isograd
from isograd import dist_autograd, rpc
from workers import assert_become_empty, run_caller, run_workers


def layer(seed):
    torch.manual_seed(seed)
    return nn.Linear(3, 3, dtype=torch.float64)


def rows(seed):
    return (torch.arange(6, dtype=torch.float64).view(2, 3) * (seed + 1)).cos().requires_grad_()


def references_to_parameters(module):
    return [rpc.RRef(parameter) for parameter in module.local_value().parameters()]


def gradient_of(parameter, context):
    return dist_autograd.get_gradients(context).get(parameter.local_value())


class RemoteLayer:
    def __init__(self, worker, seed):
        self.module = rpc.remote(worker, layer, (seed,))
        self.parameters = rpc.rpc_sync(worker, references_to_parameters, (self.module,))

    def __call__(self, inputs):
        return self.module.rpc_sync().forward(inputs)

    def gradients(self, context):
        return [rpc.rpc_sync(p.owner(), gradient_of, (p, context)) for p in self.parameters]


def apply_twice(module, inputs):
    return checkpoint(module, module(inputs).tanh(), use_reentrant=False)


@rpc.functions.async_execution
def relay(module, inputs):
    later = module.rpc_async().forward(inputs)
    return later.then(lambda done: rpc.rpc_sync(0, torch.sin, (done.wait(),)))


def test_gradients_equal_one_process_in_contexts_that_run_at_once():
    def check():
        first, second, unused = RemoteLayer(1, 1), RemoteLayer(2, 2), RemoteLayer(2, 3)
        sent = layer(4)

        def compare(seed):
            one, two = references[seed]
            x = rows(seed)
            loss = (two(apply_twice(sent, one(x).sin())) * x).sum()
            leaves = [x, *sent.parameters(), *one.parameters(), *two.parameters()]
            expected = torch.autograd.grad(loss, leaves)
            with dist_autograd.context() as context:
                hidden = rpc.rpc_sync(2, relay, (first.module, x))
                unused(hidden)
                loss = (second(rpc.rpc_sync(1, apply_twice, (sent, hidden))) * x).sum()
                dist_autograd.backward(context, [loss])
                own = [dist_autograd.get_gradients(context)[leaf] for leaf in leaves[:3]]
                remote = [*first.gradients(context), *second.gradients(context)]
                torch.testing.assert_close([*own, *remote], list(expected))
                assert unused.gradients(context) == [None, None]
            assert x.grad is None

        references = [(layer(1), layer(2)) for _ in range(24)]
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(compare, range(24)))

    run_caller(3, check)


class Planted(torch.autograd.Function):
    @staticmethod
    def forward(context, value):
        return value.clone()

    @staticmethod
    def backward(context, gradient):
        raise ArithmeticError("planted")


def plant(value):
    return Planted.apply(value)


def test_an_error_in_backward_names_its_worker_and_leaves_nothing():
    def check():
        for _ in range(3):
            with dist_autograd.context() as context:
                x = rows(0)
                loss = rpc.rpc_sync(1, plant, (x,)).sum()
                with pytest.raises(rpc.RemoteError, match=r'(?s)"w1".*planted'):
                    dist_autograd.backward(context, [loss])
                loss = plant(rpc.rpc_sync(1, torch.sin, (x,))).sum()
                with pytest.raises(ArithmeticError, match="planted"):
                    dist_autograd.backward(context, [loss])
                with pytest.raises(RuntimeError, match="Use dist_autograd's backward"):
                    rpc.rpc_sync(1, torch.sin, (x,)).sum().backward()
                rpc.remote(1, torch.sum, (x,)).backward(context)
                assert dist_autograd.get_gradients(context)[x].equal(torch.ones_like(x))
        assert_become_empty(0, 1)

    run_caller(2, check)


class Tagged(torch.Tensor):
    pass


def tag(value):
    return value.as_subclass(Tagged)


def stale_view():
    weight = rows(0)
    view = weight.chunk(2)[0]
    weight.detach().add_(1)
    return view


def test_a_gradient_that_cannot_travel_back_is_refused():
    def check():
        tagged = rows(0).as_subclass(Tagged)
        with dist_autograd.context(), pytest.raises(isograd.UsageError, match="back to a Tagged"):
            rpc.rpc_sync(0, torch.sin, (tagged,))
        with dist_autograd.context() as context:
            with pytest.raises(isograd.UsageError, match="back to a Tagged"):
                rpc.rpc_sync(0, tag, (rows(0),))
            loss = rpc.rpc_sync(0, stale_view).sum()
            with pytest.raises(RuntimeError, match="is a view and its base"):
                dist_autograd.backward(context, [loss])

    run_caller(1, check)


def test_the_optimizer_equals_one_process():
    def check():
        remote = [RemoteLayer(worker, worker) for worker in range(3)]
        local = [layer(worker) for worker in range(3)]
        parameters = [parameter for each in remote for parameter in each.parameters]
        optimizer = isograd.DistributedOptimizer(torch.optim.AdamW, parameters, 0.3, eps=0.5)
        expected = [parameter for each in local for parameter in each.parameters()]
        alone = torch.optim.AdamW(expected, 0.3, eps=0.5)
        for step in range(4):
            # The context never reaches the last owner in odd steps.
            def loss(layers, step=step):
                hidden = layers[1](layers[0](rows(step)).tanh())
                return (hidden if step % 2 else layers[2](hidden)).square().sum()

            with dist_autograd.context() as context:
                dist_autograd.backward(context, [loss(remote)])
                optimizer.step(context)
            alone.zero_grad()
            loss(local).backward()
            alone.step()
        torch.testing.assert_close([p.to_here() for p in parameters], expected, rtol=0, atol=0)
        with pytest.raises(isograd.UsageError, match="no autograd context"):
            optimizer.step(context)
        with pytest.raises(ValueError, match="Invalid learning rate"):
            isograd.DistributedOptimizer(torch.optim.SGD, parameters, lr=-1)
        with pytest.raises(TypeError, match=r"Pass RRef\(parameter\)"):
            isograd.DistributedOptimizer(torch.optim.SGD, expected, lr=1)

    run_caller(3, check)


@pytest.mark.parametrize(
    "wrap", [isograd.DistributedDataParallel, nn.parallel.DistributedDataParallel]
)
def test_a_data_parallel_model_is_averaged_inside_a_context(wrap):
    def check(rank):
        model = layer(0)
        reference = copy.deepcopy(model)
        parallel = wrap(model)
        for step in range(3):
            reference.zero_grad()
            for each in range(3):
                (reference(rows(3 * step + each).sin()).square().sum() / 3).backward()
            with dist_autograd.context() as context:
                hidden = rpc.rpc_sync((rank + 1) % 3, torch.sin, (rows(3 * step + rank),))
                dist_autograd.backward(context, [parallel(hidden).square().sum()])
                gradients = dist_autograd.get_gradients(context)
            for own, expected in zip(model.parameters(), reference.parameters(), strict=True):
                torch.testing.assert_close(gradients[own], expected.grad)
                assert own.grad is None
        dist.barrier()

    run_workers(3, check, backend="isograd", environment={"WORLD_SIZE": "3"})


def test_a_step_does_not_mix_with_another_contexts_average():
    def check(rank):
        model = layer(0)
        parallel = isograd.DistributedDataParallel(model, check_drift=False)
        optimizer = isograd.DistributedOptimizer(torch.optim.SGD, [rpc.RRef(model.bias)], lr=1)
        before = model.bias.detach().clone()
        with dist_autograd.context() as first, ThreadPoolExecutor(1) as thread:
            dist_autograd.backward(first, [parallel(rows(0)).sum()])
            with dist_autograd.context() as second:
                loss = 5 * parallel(rows(0)).sum()
                # Rank 0 steps while its pass waits for rank 1.
                step = thread.submit(lambda: (time.sleep(0.2), optimizer.step(first)))
                time.sleep(0.6 * rank)
                dist_autograd.backward(second, [loss])
                step.result()
                assert dist_autograd.get_gradients(second)[model.bias].tolist() == [10] * 3
        assert model.bias.equal(before - 2)
        assert model.bias.grad is None

    run_workers(2, check, backend="isograd", environment={"WORLD_SIZE": "2"})


def test_sharded_gradients_are_refused_inside_a_context():
    def check(rank):
        model = layer(0)
        optimizer = isograd.ShardedOptimizer(model.parameters(), torch.optim.SGD, lr=1)
        parallel = isograd.ShardedDataParallel(model, optimizer)
        with dist_autograd.context() as context, pytest.raises(ValueError, match="sharded"):
            dist_autograd.backward(context, [parallel(rows(0)).sum()])

    run_workers(2, check, backend="isograd", environment={"WORLD_SIZE": "2"})


EXAMPLES = pytest.mark.parametrize(
    "example",
    [["parameter_server"], [sys.executable, parameter_server.__file__]],
    ids=["C++", "Python"],
)


def assert_equal_to_one_process(output):
    differences = re.findall(r"largest difference from one process: (\S+)", output)
    assert [float(difference) < 1e-6 for difference in differences] == [True, True], output


@EXAMPLES
def test_the_example_equals_one_process(example):
    job = subprocess.run(
        ["isograd", "run", "-n", "3", *example], stdout=subprocess.PIPE, timeout=200, check=True
    )
    assert_equal_to_one_process(job.stdout.decode())


def run_on(hosts, command, **variables):
    """The server and one trainer on the first host, and one trainer on the second."""
    variables |= {"WORLD_SIZE": "3", "MASTER_ADDR": "10.0.0.1", "MASTER_PORT": "29500"}
    ranks = [
        subprocess.Popen(
            ["ip", "netns", "exec", hosts[rank // 2], *command],
            env={**os.environ, **variables, "RANK": str(rank), "ISOGRAD_TIMEOUT": "100"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(3)
    ]
    try:
        return [(process.communicate(timeout=200)[0], process.returncode) for process in ranks]
    finally:
        for process in ranks:
            process.kill()


@EXAMPLES
def test_the_example_runs_across_two_hosts(example, hosts):
    outputs, statuses = zip(*run_on(hosts, example, ISOGRAD_SECRET="s" * 32), strict=True)
    assert statuses == (0, 0, 0), outputs
    assert_equal_to_one_process("".join(outputs))


def test_workers_on_two_hosts_must_be_given_a_secret(hosts):
    for output, status in run_on(hosts, ["parameter_server"], ISOGRAD_SECRET=""):
        assert (status, "ISOGRAD_SECRET is not set" in output) == (1, True), output
