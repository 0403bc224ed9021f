"""Data parallel on devices that record graphs: LibTorch's own, and XLA if it is installed."""

import copy
import importlib.util

import pytest
import torch
import torch.distributed as dist

import isograd
from ranks import run_ranks
from twins import Layers, batch

needs_xla = pytest.mark.skipif(
    importlib.util.find_spec("torch_xla") is None, reason="torch_xla is not installed"
)
pytestmark = pytest.mark.parametrize("kind", ["lazy", pytest.param("xla", marks=needs_xla)])


def open_device(kind):
    """The device, and the function that ends a step's graph on it."""
    if kind == "xla":
        import torch_xla

        return torch_xla.device(), torch_xla.sync
    import torch._lazy
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()
    return torch.device("lazy"), torch._lazy.mark_step


def run_on(kind, function):
    size = 2 if kind == "xla" else 3
    run_ranks(size, function, environment={"PJRT_DEVICE": "CPU"}, deadline=120)


def average_beneath_the_views(tensor):
    """Writes to the tensor under the functional wrapper, as a device's own collectives do."""
    torch._sync(tensor)
    total = tensor.cpu()
    dist.all_reduce(total, dist.ReduceOp.AVG)
    torch._from_functional_tensor(tensor).copy_(total)


def stale_hook(state, bucket):
    average_beneath_the_views(bucket.buffer())
    future = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future


def route_of(rank, step):
    return "ac" if step == 2 and rank == 0 else "abc"


@pytest.mark.parametrize("views", [True, False])
@pytest.mark.parametrize("hook", [None, stale_hook])
def test_training_equals_one_cpu_process(kind, views, hook):
    def run(rank):
        device, end_graph = open_device(kind)
        torch.manual_seed(0)
        reference = Layers("abcd")
        reference.register_buffer("rank", torch.zeros(2))
        module = copy.deepcopy(reference)
        for tensor in module.state_dict().values():
            tensor.add_(rank)
        model = isograd.DistributedDataParallel(
            module.to(device), gradient_as_bucket_view=views, bucket_cap_mb=200 / 2**20
        )
        if hook:
            model.register_comm_hook(None, hook)
        optimizers = [torch.optim.SGD(each.parameters(), 0.5) for each in (model, reference)]
        size = dist.get_world_size()
        for step in range(4):
            for optimizer in optimizers:
                optimizer.zero_grad(set_to_none=step != 1)
            with model.no_sync():
                model(batch(rank, step + 10).to(device), "a").square().sum().backward()
            model(batch(rank, step).to(device), route_of(rank, step)).square().sum().backward()
            for other in range(size):
                loss = reference(batch(other, step + 10), "a").square().sum()
                loss += reference(batch(other, step), route_of(other, step)).square().sum()
                (loss / size).backward()
            for optimizer in optimizers:
                optimizer.step()
            end_graph()
            for own, twin in zip(model.parameters(), reference.parameters(), strict=True):
                assert own.device.type == kind
                assert (own.grad is None) == (twin.grad is None)
                if twin.grad is not None:
                    torch.testing.assert_close(own.grad.cpu(), twin.grad, rtol=1e-3, atol=1e-4)
                torch.testing.assert_close(own.cpu(), twin, rtol=1e-3, atol=1e-4)
            assert module.rank.cpu().tolist() == [0, 0]

    run_on(kind, run)


def test_a_view_made_before_that_collective_is_stale(kind):
    def run(rank):
        device, _ = open_device(kind)
        flat = torch.full((4,), float(rank)).to(device)
        old = flat[:2]
        average_beneath_the_views(flat)
        assert flat[:2].cpu().tolist() == [(dist.get_world_size() - 1) / 2] * 2
        assert old.cpu().tolist() == [rank] * 2

    run_on(kind, run)
