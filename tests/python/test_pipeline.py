import copy
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

import isograd
from ranks import run_ranks
from twins import batch

mse = nn.functional.mse_loss


class Tangled(nn.Module):
    """Has a skip connection, a tied parameter, a tied module, and a shape that crosses stages."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(8) + 0.5)
        self.first = nn.Linear(8, 8)
        self.twice = nn.Linear(8, 8)
        self.body = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))
        self.last = nn.Linear(8, 8)
        self.last.weight = self.first.weight
        self.spare = nn.Linear(2, 2)
        self.register_buffer("shift", torch.ones(8), persistent=False)

    def forward(self, x, gain=1.0):
        shape, positive = x.shape, x > 0
        skip = self.first(x * self.scale).tanh()
        hidden = self.body(self.twice(skip).tanh()).relu_()
        hidden = self.twice(hidden + self.shift) + skip * positive
        return (self.last(hidden) * self.scale * gain + self.body[0].bias).view(shape)


def seeded(factory, seed=0):
    torch.manual_seed(seed)
    return factory()


def expect_call(pipeline, reference, rows=(503, 503), step=0, sizes=(8,), loss_fn=mse):
    batches = [
        (batch(replica, step, (count, *sizes)), batch(replica + 9, step, (count, *sizes)))
        for replica, count in enumerate(rows[: pipeline.replicas])
    ]
    loss = pipeline.forward_backward(*batches[pipeline.replica])
    inputs, targets = map(torch.cat, zip(*batches, strict=True))
    expected = loss_fn(reference(inputs), targets)
    expected.backward()
    torch.testing.assert_close(loss, expected.detach())
    whole = dict(reference.named_parameters())
    for name, parameter in pipeline.named_parameters():
        torch.testing.assert_close(parameter.grad, whole[name].grad)


@pytest.mark.parametrize("shared", ["replicate", "transmit"])
@pytest.mark.parametrize("schedule", ["1f1b", "gpipe", "interleaved"])
def test_a_traced_model_on_three_stages_of_two_replicas_equals_one_process(schedule, shared):
    cuts = ["body.1", "last"]
    if schedule == "interleaved":
        cuts = ["twice", "body.0", "body.1", "body.2", "last"]

    def run(rank):
        reference = seeded(Tangled)
        pipeline = isograd.Pipeline(
            seeded(Tangled), mse, 3, 5, schedule=schedule, shared=shared, split_at=cuts
        )
        optimizer = isograd.ShardedOptimizer(
            pipeline.parameters(), optim.SGD, pipeline.data_group, lr=0.3, momentum=0.5
        )
        plain = optim.SGD(reference.parameters(), lr=0.3, momentum=0.5)
        for step in range(3):
            expect_call(pipeline, reference, step=step, sizes=(step + 1, 8))
            for each in optimizer, plain:
                each.step()
                each.zero_grad()
        return pipeline.state_dict(), reference.state_dict()

    results = run_ranks(6, run)
    merged = {}
    for state, _ in results:
        for name, value in state.items():
            assert torch.equal(merged.setdefault(name, value), value), name
    torch.testing.assert_close(merged, dict(results[0][1]))


def test_a_module_is_split_by_its_parameters_and_takes_keywords():
    def run(rank):
        reference = seeded(Tangled)
        pipeline = isograd.Pipeline(seeded(Tangled), mse)
        assert (pipeline.stage, pipeline.stages, pipeline.replicas) == (rank, 2, 1)
        expect_call(pipeline, reference, rows=[3])
        inputs = {"x": batch(0, 0, (5, 8)), "gain": 3.0}
        output = pipeline(inputs)
        if rank == 1:
            torch.testing.assert_close(output, reference(**inputs))
        else:
            assert output is None
        torch.testing.assert_close(
            pipeline.evaluate(inputs, inputs["x"]), mse(reference(**inputs), inputs["x"])
        )

    run_ranks(2, run)


class Fork(nn.Linear):
    def forward(self, x):
        return {"main": super().forward(x), "rest": (x.argmax(1), x.half() * 2, None, "word")}


class Merge(nn.Linear):
    def forward(self, flow):
        index, half, nothing, word = flow["rest"]
        assert (index.dtype, half.dtype, nothing, word) == (torch.long, torch.half, None, "word")
        return super().forward(flow["main"]) + index[:, None]


@pytest.mark.parametrize("backend", ["isograd", "gloo"])
def test_any_values_pass_between_stages(backend):
    def factory():
        return nn.Sequential(nn.Linear(8, 8), Fork(8, 8), nn.Identity(), Merge(8, 8))

    def run(rank):
        pipeline = isograd.Pipeline(seeded(factory), mse, microbatches=3, balance=[2, 1, 1])
        reference = seeded(factory)
        for step, rows in enumerate([8, 2]):
            expect_call(pipeline, reference, [rows], step)

    run_ranks(3, run, backend=backend)


def test_factories_run_only_on_their_stage_and_cannot_hide_sharing():
    def run(rank):
        built = []
        table = seeded(lambda: nn.Linear(8, 8), rank)

        def own(index):
            return lambda: built.append(index) or nn.Linear(8, 8)

        def head():
            layer = nn.Linear(8, 8)
            layer.weight = table.weight
            return layer

        pipeline = isograd.Pipeline([table, own(1), own(2), head], mse)
        assert built == [rank + 1]
        states = [None, None]
        dist.all_gather_object(states, pipeline.state_dict())
        reference = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))
        reference[3].weight = reference[0].weight
        reference.load_state_dict(states[0] | states[1])
        assert torch.equal(table.weight, seeded(lambda: nn.Linear(8, 8)).weight)
        expect_call(pipeline, reference, [4])

        with pytest.raises(isograd.UsageError, match=r"has not made 1\.weight itself"):
            isograd.Pipeline([own(0), head], mse)

    run_ranks(2, run)


def linear_layers():
    return [nn.Linear(8, 8) for _ in range(2)]


def test_a_wrapper_that_takes_a_stage_over_averages_its_gradients():
    def run(rank):
        layers = seeded(linear_layers)
        pipeline = isograd.Pipeline(layers, mse, stages=2)
        layer = layers[pipeline.stage]
        wrapper = isograd.DistributedDataParallel(layer, process_group=pipeline.data_group)
        wrapper(torch.ones(1, 8)).sum().backward()
        assert torch.equal(layer.bias.grad, torch.ones(8))

    run_ranks(4, run)


def test_the_norm_counts_a_layer_that_another_pipeline_has_a_replica_of():
    def run(rank):
        own = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
        across = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]
        layers = seeded(linear_layers)
        pipeline = isograd.Pipeline(layers, mse, stages=2, process_group=own)
        wrapper = isograd.DistributedDataParallel(layers[pipeline.stage], process_group=across)
        for parameter in wrapper.parameters():
            parameter.grad = torch.ones_like(parameter)
        assert pipeline.clip_grad_norm(100).item() == pytest.approx(12)

    run_ranks(4, run)


def test_a_loss_may_report_its_count():
    def summed(output, targets):
        chosen = targets > 1.5
        return (output - targets)[chosen].square().sum(), chosen.sum()

    def run(rank):
        pipeline = isograd.Pipeline(seeded(Tangled), summed, 2, 4, reduction="sum")
        expect_call(pipeline, seeded(Tangled), (5, 3), loss_fn=lambda *a: torch.div(*summed(*a)))

    run_ranks(4, run)


def test_an_overflow_on_one_stage_skips_the_step_on_all():
    def run(rank):
        model = seeded(lambda: nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)))
        pipeline = isograd.Pipeline(model, mse, 2)
        optimizer = optim.SGD(pipeline.parameters(), lr=1)
        scaler = torch.amp.GradScaler("cpu", init_scale=8)
        hook = model[0].bias.register_hook(lambda g: g * torch.inf if rank == 0 else g)
        for skipped in True, False:
            before = copy.deepcopy(pipeline.state_dict())
            optimizer.zero_grad()
            x = batch(0, 0, (4, 8))
            pipeline.forward_backward(x, x, loss_scale=scaler.scale(torch.ones(())))
            scaler.step(optimizer)
            scaler.update()
            after = pipeline.state_dict()
            assert all(torch.equal(before[name], after[name]) == skipped for name in before)
            hook.remove()
        assert scaler.get_scale() == 4

    run_ranks(4, run)


@pytest.mark.parametrize("backward", [False, True])
def test_an_exception_names_its_stage_and_micro_batch(backward):
    def run(rank):
        model = seeded(Tangled)
        pipeline = isograd.Pipeline(model, mse, split_at=["body", "last"])
        calls = []

        def fail(*unused):
            calls.append(None)
            if len(calls) == 3:
                raise KeyError("planted")

        register = model.body.register_forward_hook
        (model.body[1].bias.register_hook if backward else register)(fail)
        with pytest.raises(isograd.StepAbortedError, match=r"(?s)Stage 1 .*batch 2: .*planted"):
            expect_call(pipeline, seeded(Tangled))
        expect_call(pipeline, seeded(Tangled))

    run_ranks(3, run)


@pytest.mark.parametrize(
    ("options", "grows"),
    [({}, False), ({"schedule": "gpipe"}, True), ({"schedule": "gpipe", "recompute": True}, False)],
)
def test_activations_grow_with_the_micro_batches_only_in_plain_gpipe(options, grows):
    def run(rank):
        def most_alive(microbatches):
            alive, counts = weakref.WeakSet(), []

            class Saved:
                def __init__(self, tensor):
                    self.tensor = tensor.detach()
                    alive.add(self)
                    counts.append(len(alive))

            pipeline = isograd.Pipeline(seeded(Tangled), mse, 2, microbatches, **options)
            x = batch(0, 0, (microbatches, 8))
            with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
                pipeline.forward_backward(x, x)
            return max(counts)

        assert most_alive(16) == most_alive(4) * (4 if grows else 1)

    run_ranks(2, run)


def test_checkpoints_pass_between_splits_and_plain_models(tmp_path):
    path = tmp_path / "checkpoint"

    def groups(model):
        named = dict(model.named_parameters())
        return [
            {"params": [p for name, p in named.items() if "bias" in name], "weight_decay": 0},
            {"params": [p for name, p in named.items() if "bias" not in name]},
        ]

    def resume(step, **options):
        def run(rank):
            pipeline = isograd.Pipeline(seeded(Tangled, step), mse, **options)
            optimizer = isograd.ShardedOptimizer(
                groups(pipeline), optim.AdamW, pipeline.data_group, lr=0.05, eps=1e-3
            )
            if step:
                assert isograd.load(path, pipeline, optimizer) == step - 1
            x = batch(0, step, (6, 8)).chunk(pipeline.replicas)[pipeline.replica]
            pipeline.forward_backward(x, -x)
            optimizer.step()
            isograd.save(path, pipeline, optimizer, step)

        return run

    run_ranks(4, resume(0, stages=2))
    run_ranks(3, resume(1, split_at=["twice", "body.2"], shared="transmit"))
    resumed, expected = seeded(Tangled, 9), seeded(Tangled)
    optimizers = [optim.AdamW(groups(each), lr=0.05, eps=1e-3) for each in (resumed, expected)]
    isograd.load(path, resumed, optimizers[0])
    for model, optimizer, steps in zip(
        (resumed, expected), optimizers, ([2], range(3)), strict=True
    ):
        for step in steps:
            optimizer.zero_grad()
            mse(model(batch(0, step, (6, 8))), -batch(0, step, (6, 8))).backward()
            optimizer.step()
    torch.testing.assert_close(resumed.state_dict(), expected.state_dict(), rtol=1e-4, atol=1e-4)

    def misfit(rank):
        model = Tangled()
        del model.spare
        with pytest.raises(isograd.UsageError, match=r"lacks 'spare\.bias'"):
            isograd.load(path, isograd.Pipeline(model, mse))

    run_ranks(2, misfit)


def test_bad_arguments_are_named():
    class Branching(nn.Linear):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    def run(rank):
        for model, options, message in (
            (Tangled(), {"schedule": "1F1B"}, "takes one of"),
            (Tangled(), {"split_at": "nowhere"}, "modules that the model calls"),
            (Tangled(), {"split_at": ["twice", "last"]}, "needs 1 names"),
            (Tangled(), {"split_at": "last", "balance": [1, 1]}, "either"),
            (Branching(1, 1), {}, "cannot trace Branching"),
            ([nn.Tanh(), 3], {}, "Layer 1 is 3"),
            ([nn.Tanh(), dict], {}, "factory of layer 1"),
        ):
            with pytest.raises(isograd.UsageError, match=message):
                isograd.Pipeline(model, mse, **options)
        pipeline = isograd.Pipeline(seeded(Tangled, 1), mse)
        with pytest.raises(isograd.UsageError, match="cannot be moved"):
            pipeline.double()
        with pytest.raises(isograd.UsageError, match="lacks"):
            pipeline.load_state_dict({})
        pipeline.load_state_dict(seeded(Tangled).state_dict())
        expect_call(pipeline, seeded(Tangled))

    run_ranks(2, run)
