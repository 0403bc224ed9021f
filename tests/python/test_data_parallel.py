"""The gradients of isograd.DistributedDataParallel equal those of one process."""

import dataclasses

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import isograd
from ranks import run_ranks
from twins import Layers, Twins, backward, batch


@pytest.mark.parametrize("backend", ["isograd", "gloo"])
@pytest.mark.parametrize("options", [{}, {"bucket_cap_mb": 1e-4, "gradient_as_bucket_view": False}])
def test_bit_identical_over_shared_memory(backend, options):
    def run(rank):
        twins = Twins(**options)
        assert twins.model._reducer.transport == "shm"
        twins.train()

    run_ranks(3, run, backend=backend)


@pytest.fixture(params=["shm", "gloo"])
def on_ranks(request):
    """Runs a scenario on twins, over shared memory and overlapped on Gloo."""

    def start(size, scenario, factory=Layers):
        def run(rank):
            twins = Twins(factory, bucket_cap_mb=1e-4)
            twins.exact = request.param == "shm"
            scenario(twins)

        transport = "auto" if request.param == "shm" else "gloo"
        run_ranks(size, run, environment={"ISOGRAD_TRANSPORT": transport})

    return start


def test_ranks_may_use_other_parameters_in_other_orders(on_ranks):
    def scenario(twins):
        for routes in ["abc"] * 3, ["abc", "cba", "bac"], ["a", "b", "a"], ["b"] * 3:
            twins.step(lambda model, rank, routes=routes: backward(model, rank, 0, routes[rank]))

    on_ranks(3, scenario)


def test_an_unused_parameter_is_not_decayed(on_ranks):
    def scenario(twins):
        optimizer = torch.optim.AdamW(twins.model.parameters(), lr=0.1, weight_decay=0.5)
        head = twins.model.module["c"].weight
        weights = []
        for route in "abc", "ab":
            optimizer.zero_grad()
            backward(twins.model, twins.rank, 0, route)
            optimizer.step()
            weights.append(head.detach().clone())
        assert torch.equal(*weights)
        assert optimizer.state[head]["step"] == 1

    on_ranks(2, scenario)


@pytest.mark.parametrize("backward_inside", [True, False])
def test_no_sync_accumulates_and_sends_nothing(on_ranks, backward_inside):
    def work(model, rank):
        # Rank 1 alone has this micro-batch, so a collective in it could not be matched.
        for step in range(rank):
            with model.no_sync():
                loss = model(batch(rank, step + 1), "a").sum()
                if backward_inside:
                    loss.backward()
            if not backward_inside:
                loss.backward()
        backward(model, rank, 0, "b")

    on_ranks(2, lambda twins: [twins.step(work) for _ in range(2)])


@dataclasses.dataclass
class Result:
    values: dict


class Wrapped(Layers):
    def forward(self, x, route):
        return Result({"x": [super().forward(x, route)], "name": "text"})


def test_a_rank_that_uses_no_parameter_takes_part(on_ranks):
    def leaf(model, rank):
        model(batch(rank).requires_grad_(), "abc"[: 3 * rank]).sum().backward()

    def nested(model, rank):
        model(batch(rank).requires_grad_() * 2, "abc"[: 3 * rank]).values["x"][0].sum().backward()

    on_ranks(2, lambda twins: [twins.step(leaf) for _ in range(3)])
    on_ranks(2, lambda twins: [twins.step(nested) for _ in range(3)], Wrapped)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpointed_layer_may_be_used_twice(on_ranks, reentrant):
    class Checkpointed(Layers):
        def forward(self, x, route):
            x = self["a"](x)
            for name in route:
                x = checkpoint(self[name], x, use_reentrant=reentrant).tanh()
            return x

    def scenario(twins):
        twins.train("bc")
        twins.exact = False
        twins.train("bcc")

    on_ranks(3, scenario, Checkpointed)


def test_counted_samples_weight_the_mean(on_ranks):
    tokens = [[1, 7], [3, 0]]

    def work(model, rank):
        for micro, count in enumerate(tokens[rank]):
            if isinstance(model, isograd.DistributedDataParallel):
                model.require_backward_grad_sync = micro == 1
                model.count_samples(torch.tensor(count))
            model(batch(rank, micro, (count, 4))).sum().backward()

    def scenario(twins):
        twins.exact = False
        for _ in range(3):
            twins.step(work, divisor=11)

    on_ranks(2, scenario)


def test_double_backward(on_ranks):
    def penalty(model, rank):
        x = batch(rank).requires_grad_()
        loss = model(x).square().sum()
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        (loss + slope.square().sum()).backward()

    def scenario(twins):
        twins.step(penalty)
        twins.step(penalty)
        # The gradient of a function of the averaged gradient.
        twins.exact = False
        for model, ranks in (twins.model, [twins.rank]), (twins.reference, range(twins.size)):
            model.zero_grad()
            loss = sum(model(batch(rank)).square().sum() for rank in ranks) / len(ranks)
            with pytest.warns(UserWarning, match="reference cycle"):
                torch.set_warn_always(True)
                loss.backward(create_graph=True)
            norm = sum(parameter.grad.square().sum() for parameter in model.parameters())
            model.zero_grad()
            norm.backward()
        twins.compare()

    on_ranks(2, scenario)


def test_autocast_with_a_scaler_skips_a_step_on_all_ranks(on_ranks):
    def work(model, rank):
        with torch.autocast("cpu", torch.bfloat16):
            backward(model, rank)

    def scenario(twins):
        twins.step(work)
        optimizer = torch.optim.SGD(twins.model.parameters(), lr=0.1)
        scaler = torch.amp.GradScaler("cpu", init_scale=8)
        weight = twins.model.module["c"].weight
        for overflow in True, False:
            before = weight.detach().clone()
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = twins.model(batch(twins.rank)).sum()
            scaler.scale(loss * (torch.inf if overflow and twins.rank == 1 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            assert scaler.get_scale() == 4
            assert torch.equal(weight, before) == overflow

    on_ranks(2, scenario)


@pytest.mark.parametrize("compiled", ["module", "wrapper"])
def test_a_compiled_model_equals_an_eager_one(compiled):
    class Checkpointed(Layers):
        def forward(self, x):
            return self["b"](checkpoint(self["a"], x, use_reentrant=False).tanh())

    def run(rank):
        twins = Twins(Checkpointed)
        twins.exact = False
        graphs = []

        def backend(graph, inputs):
            graphs.append(graph)
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        if compiled == "module":
            twins.model.module.compile(backend=backend)
        else:
            twins.model = torch.compile(twins.model, backend=backend)
        for rows in 16, 7, 7:
            twins.step(lambda model, r, rows=rows: model(batch(r, 0, (rows, 4))).sum().backward())
        assert graphs

    run_ranks(2, run)


def test_dtypes_layouts_and_sparse_gradients(on_ranks):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.base = nn.Linear(4, 4).half().requires_grad_(False)
            self.wide = nn.Conv2d(1, 2, 3, padding=1).to(memory_format=torch.channels_last)
            self.narrow = nn.Conv2d(2, 1, 1).to(memory_format=torch.channels_last)
            self.transposed = nn.Parameter(torch.randn(4, 4).t())
            self.common = nn.Embedding(9, 4, sparse=True)
            self.rare = nn.Embedding(9, 4, sparse=True)

        def forward(self, x, rows, use_rare):
            x = self.base(x.half()).float() + self.common(rows)
            x = x + self.rare(rows) if use_rare else x
            return self.narrow(self.wide((x @ self.transposed)[None, None])).tanh().sum()

    def scenario(twins):
        twins.exact = False
        for step in range(3):
            twins.step(
                lambda model, rank, step=step: model(
                    batch(rank), torch.tensor([rank, 5, 5]), step > 0 and rank == 1
                ).backward()
            )
            for own, twin in twins.pairs():
                if twin.grad is not None and not twin.grad.is_sparse:
                    assert own.grad.stride() == own.stride()

    on_ranks(2, scenario, Mixed)


def test_half_gradients_are_summed_in_32_bits():
    def run(rank):
        model = isograd.DistributedDataParallel(nn.Linear(1, 1, bias=False).half())
        for value in 30000, 6e-8:
            x = torch.full((1, 1), value, dtype=torch.half)
            model.zero_grad()
            model(x).backward()
            assert torch.equal(model.module.weight.grad, x)

    run_ranks(4, run)


def test_the_model_may_change_after_wrapping(on_ranks):
    def factory():
        layers = Layers()
        layers["a"].requires_grad_(False)
        return layers

    def new_weight(module):
        module["b"].weight = nn.Parameter(torch.randn(4, 4))

    def scenario(twins):
        twins.train()
        for change in (
            lambda module: module["a"].requires_grad_(True),
            lambda module: module["a"].requires_grad_(False),
            lambda module: module.double().float(),
            new_weight,
            lambda module: module.update({"c": nn.Linear(4, 4)}),
        ):
            twins.change(change)
            twins.train()

    on_ranks(3, scenario, factory)


def test_the_users_hooks_work_whenever_they_were_registered(on_ranks):
    def factory():
        layers = Layers()
        layers["a"].weight.register_hook(lambda gradient: gradient * 2)
        return layers

    def scenario(twins):
        calls = []
        twins.change(lambda module: module["b"].weight.register_hook(lambda gradient: -gradient))
        twins.model.module["c"].bias.register_post_accumulate_grad_hook(calls.append)
        twins.train()
        assert len(calls) == 3

    on_ranks(2, scenario, factory)


def test_the_loss_may_bypass_the_wrapper(on_ranks):
    def work(model, rank):
        getattr(model, "module", model)["b"](batch(rank)).sum().backward()

    on_ranks(2, lambda twins: [twins.step(work) for _ in range(2)])


def test_gradients_may_be_cleared_either_way_and_kept(on_ranks):
    def scenario(twins):
        kept = []
        for step in range(6):
            to_none = step % 3 != 1
            if to_none and step > 0:
                gradient = twins.model.module["c"].weight.grad
                kept.append((gradient.numpy(), gradient.clone()))
                del gradient
            twins.model.zero_grad(set_to_none=to_none)
            backward(twins.model, twins.rank, step)
            twins.run_reference(lambda model, rank, step=step: backward(model, rank, step), 2)
            twins.compare()
        assert all(torch.equal(torch.from_numpy(array), values) for array, values in kept)

    on_ranks(2, scenario)


def test_gradients_stay_in_one_bucket_once_python_has_seen_them():
    def run(rank):
        twins = Twins()
        addresses = set()
        for _ in range(4):
            twins.train(steps=1)
            addresses.add(twins.model.module["a"].weight.grad.data_ptr())
        assert len(addresses) == 1

    run_ranks(2, run)


def test_buffers_follow_rank_0_and_evaluation_sends_nothing(on_ranks):
    def factory():
        return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh())

    def work(model, rank):
        (model(batch(rank, 0)).square().sum() - model(batch(rank, 1)).exp().sum()).backward()

    def scenario(twins):
        work(twins.model, twins.rank)
        work(twins.reference, 0)
        torch.testing.assert_close(twins.model.module.state_dict(), twins.reference.state_dict())
        twins.step(work)
        if twins.rank == 0:
            twins.model.eval()(batch(0))
            assert all(name.startswith("module.") for name in twins.model.state_dict())
        dist.barrier()

    on_ranks(2, scenario, factory)


def test_sync_batch_norm_sees_all_samples():
    def run(rank):
        torch.manual_seed(0)
        reference = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, momentum=None)).double()
        torch.manual_seed(0)
        plain = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, momentum=None)).double()
        model = isograd.DistributedDataParallel(isograd.SyncBatchNorm.convert_sync_batchnorm(plain))
        own = [slice(0, 3), slice(3, 4), slice(4, 4)][rank]
        for step in range(2):
            x, weights = batch(0, step, (2, 4, 4)).double()
            expected, output = reference(x), model(x[own])
            torch.testing.assert_close(output, expected[own])
            (expected * weights).tanh().sum().div(4).backward()
            model.count_samples(len(output))
            (output * weights[own]).tanh().sum().backward()
            for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
                torch.testing.assert_close(ours.grad, theirs.grad)
            torch.testing.assert_close(model.module.state_dict(), reference.state_dict())
            model.zero_grad()
            reference.zero_grad()
        if rank == 1:
            torch.testing.assert_close(model.eval()(x), reference.eval()(x))
        dist.barrier()

    run_ranks(3, run, backend="gloo")
