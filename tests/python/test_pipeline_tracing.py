"""A traced model must do what its `forward` does, in every mode."""

import gc
import weakref

import numpy
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import isograd
from ranks import run_ranks
from twins import batch

mse = nn.functional.mse_loss
X, Y = batch(0, 0, (6, 4)), batch(1, 0, (6, 4))


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.gain = gain
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.gain * gradient, None


class Slope(nn.Module):
    """Needs gradients even in evaluation."""

    def forward(self, x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(x.sin().sum(), x)[0]


class Inner(nn.Sequential):
    def forward(self, x):
        return super().forward(x) * (2 if self.training else 3)


class Model(nn.Module):
    def __init__(self, code):
        super().__init__()
        torch.manual_seed(0)
        self.code, self.cache = code, None
        self.first, self.extra, self.last = (nn.Linear(4, 4) for _ in range(3))
        self.inner = Inner(nn.Linear(4, 4), nn.Linear(4, 4))
        self.slope, self.drop = Slope(), nn.Dropout(1)
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        return self.last(self.code(self, self.first(x)))


def grad_modes(model, x):
    view = x.T
    with torch.no_grad():
        scale = model.extra(view.T).abs().amax(1, keepdim=True)
        with torch.enable_grad():
            kept = model.inner(x)
            slope = model.slope(x)
        scale = scale + kept.abs()
    with torch.inference_mode():
        shift = x.tanh()
    return (view.T + kept + slope + shift) / scale * (1 if torch.is_grad_enabled() else 5)


def training_flags(model, x):
    x = model.inner(x) + nn.functional.dropout(x, 1, model.training)
    return x if model.training else model.extra(model.first(x))


def other_order(model, x):
    return model.inner(model.extra(x)) if model.training else model.extra(model.inner(x))


def sets_a_flag(model, x):
    model.drop.eval()
    kept = model.drop(x)
    model.drop.train()
    return model.inner(kept + model.drop(x))


def autocasts(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        x = model.extra(x)
    with torch.autocast("cpu", enabled=False):
        return model.inner(x.float())


def functions(model, x):
    if model.cache is None:
        model.cache = torch.arange(x.size(1))
    x = Reversal.apply(x + model.cache, 0.5)
    return checkpoint(model.inner, x, use_reentrant=True)


def pipeline_of(model):
    return isograd.Pipeline(model, mse, 2, 2, split_at="inner.1")


def expect_same(pipeline, reference):
    pipeline.zero_grad()
    reference.zero_grad()
    pipeline.forward_backward(X, Y)
    for x, y in zip(X.chunk(2), Y.chunk(2), strict=True):
        (mse(reference(x), y) / 2).backward()
    for name, parameter in pipeline.named_parameters():
        torch.testing.assert_close(parameter.grad, reference.get_parameter(name).grad, msg=name)
    with torch.no_grad():
        torch.testing.assert_close(pipeline.evaluate(X, Y), mse(reference(X), Y))


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_traced_code_keeps_its_modes():
    def run(rank):
        for code in grad_modes, training_flags, other_order, sets_a_flag, autocasts, functions:
            model, reference = Model(code), Model(code)
            with torch.no_grad():
                pipeline = pipeline_of(model)
            expect_same(pipeline, reference)
            model.eval()
            expect_same(pipeline, reference.eval())
            # The pipeline does not keep the other stage's weights, and can do without the model.
            other = weakref.ref(model.inner[1 - rank].weight)
            del model
            if code is training_flags:
                gc.collect()
                assert other() is None
            expect_same(pipeline.train(), reference.train())

        pipeline, reference = pipeline_of(Model(autocasts)), Model(autocasts)
        with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
            output, expected = pipeline(X), reference(X)
        assert rank == 0 or torch.equal(output, expected)

    run_ranks(2, run)


def test_what_a_graph_cannot_do_is_refused_and_works_in_a_submodule():
    reverse = Reversal.apply

    def counts(model, x):
        model.count += 1
        return x

    class Wrapped(nn.Module):
        def __init__(self, code):
            super().__init__()
            self.whole, self.tail = Model(code), nn.Tanh()

        def forward(self, x):
            return self.tail(self.whole(x))

    def run(rank):
        for code, cause in (
            (lambda model, x: x + 0 * torch.rand(4), "random numbers"),
            (lambda model, x: x.clone() if numpy.random.rand() < 0.5 else x, "random numbers"),
            (lambda model, x: reverse(x, 2), "alias of `apply`"),
            (lambda model, x: x + next(model.parameters()).norm(), "computes on"),
            (counts, "assigns to the buffer count"),
        ):
            model = Model(code)
            with pytest.raises(isograd.UsageError, match=f"{cause}.*into a submodule"):
                isograd.Pipeline(model, mse)
            assert model.count.item() == 0
            expect_same(isograd.Pipeline(Wrapped(code), mse, 2, 2), Wrapped(code))

        def never_drops(model, x):
            return x if torch.rand([]) < 0 else model.inner(x)

        with pytest.warns(UserWarning, match="changed nothing in 32 traces"):
            expect_same(pipeline_of(Model(never_drops)), Model(never_drops))

        def branches(model, x):
            return model.inner(x) if model.training or x.sum() > 0 else x

        pipeline = pipeline_of(Model(branches))
        with pytest.raises(isograd.UsageError, match="cannot trace"):
            pipeline.eval().evaluate(X, Y)
        expect_same(pipeline.train(), Model(branches))

        model, reference = Model(training_flags), Model(training_flags)
        pipeline = pipeline_of(model)
        with pytest.raises(isograd.StepAbortedError, match="different modes"):
            pipeline.train(rank == 0).evaluate(X, Y)
        for each in model, reference:
            each.train().inner.eval()
        with pytest.raises(isograd.UsageError, match="before you make the pipeline"):
            pipeline.evaluate(X, Y)
        expect_same(pipeline_of(model), reference)

    run_ranks(2, run)
