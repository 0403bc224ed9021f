"""rpc.RemoteModule, against the same module in one process."""

import pickle

import pytest
import torch
from torch import nn

import isograd
from isograd import dist_autograd, rpc
from workers import assert_become_empty, run_caller


class Scaled(nn.Module):
    def __init__(self, width, *, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.layer = nn.Linear(width, width)
        self.shift = nn.Parameter(torch.randn(width))
        self.register_forward_hook(lambda module, args, output: output.tanh())

    def forward(self, x, *, scale=1.0):
        return self.layer(x) * (scale if self.training else -scale) + self.shift


def forward_of(module, x):
    return module(x)


def state_of(module_rref):
    return module_rref.local_value().state_dict()


def test_it_trains_as_a_local_module_does():
    def check():
        twins = [Scaled(3, seed=seed) for seed in (1, 2)]
        first = rpc.RemoteModule("w1", Scaled, (3,), {"seed": 1})
        second = rpc.RemoteModule("rank:2/cpu", Scaled, args=(3,), kwargs={"seed": 2})
        parameters = first.remote_parameters() + second.remote_parameters()
        assert len(first.remote_parameters(recurse=False)) == 1
        optimizer = isograd.DistributedOptimizer(torch.optim.SGD, parameters, lr=0.5)
        local = torch.optim.SGD(nn.ModuleList(twins).parameters(), lr=0.5)
        for _ in range(3):
            x = torch.randn(2, 3, requires_grad=True)
            local.zero_grad()
            twins[1](twins[0](x, scale=2.0)).sum().backward()
            local.step()
            with dist_autograd.context() as context:
                loss = second.forward_async(first(x, scale=2.0)).wait().sum()
                dist_autograd.backward(context, [loss])
                optimizer.step(context)
                torch.testing.assert_close(dist_autograd.get_gradients(context)[x], x.grad)
        for module, twin in zip((first, second), twins, strict=True):
            state = rpc.rpc_sync(module.on, state_of, (module.get_module_rref(),))
            torch.testing.assert_close(state, twin.state_dict())

        # All of these use the one module on w1.
        alias = rpc.RemoteModule.init_from_module_rref("w1/cpu", first.get_module_rref())
        parent = nn.Sequential(first)
        for mode in (False, True):
            assert parent.train(mode)[0].training == mode
            for output in (parent(x), alias(x), rpc.rpc_sync(2, forward_of, (first, x))):
                torch.testing.assert_close(output, twins[0].train(mode)(x))
        assert first.eval() is first
        assert "RemoteModule(on='w1', device='cpu')" in repr(parent)

    run_caller(3, lambda: check() or assert_become_empty(0, 1, 2))


class DeviceNames(nn.Module):
    def __init__(self):
        import torch._lazy.ts_backend

        torch._lazy.ts_backend.init()
        super().__init__()
        self.weight = nn.Parameter(torch.full((2,), 3.0))

    def forward(self, x, *, y):
        return {"sum": x * self.weight + y, "on": [t.device.type for t in (x, y, self.weight)]}


def test_tensors_move_to_its_device_and_back_and_mistakes_are_refused():
    def check():
        module = rpc.RemoteModule("w1/lazy", DeviceNames)
        output = module(torch.ones(2), y=torch.ones(2))
        assert output["on"] == ["lazy"] * 3
        assert output["sum"].equal(torch.full((2,), 4.0))

        for place in ("", "w1/", "/cpu", "w1/cpu/cpu", "w7/cpu", "rank:7"):
            with pytest.raises(isograd.UsageError, match=r"remote_device|no worker"):
                rpc.RemoteModule(place, nn.Tanh)
        with pytest.raises(TypeError, match="args must be a tuple"):
            rpc.RemoteModule("w1", nn.Softmax, 1)
        with pytest.raises(ValueError, match=r"must make an nn\.Module"):
            rpc.RemoteModule("w1", dict)()
        for owner in (module, nn.Sequential(module)):
            for method in (owner.parameters, owner.state_dict, owner.double, owner.zero_grad):
                with pytest.raises(isograd.UsageError, match="Use remote_parameters"):
                    list(method())
        with pytest.raises(isograd.UsageError, match="only as a part of a remote call"):
            pickle.dumps(module)

    run_caller(2, check)
