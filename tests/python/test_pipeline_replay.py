"""A replayed model does what its `forward` does, or is refused."""

import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import isograd
from ranks import run_ranks
from twins import batch

mse = nn.functional.mse_loss
X, Y = batch(0, 0, (6, 4)), batch(1, 0, (6, 4))


class Block(nn.Linear):
    def forward(self, x, notes=None):
        x = super().forward(x).tanh()
        self.penalty = x.square().mean()
        if notes is not None:
            notes.append(x)
        return x


class Model(nn.Module):
    """Its `code` runs the blocks. The stages begin at `first`, `blocks.1` and `blocks.3`."""

    def __init__(self, code):
        super().__init__()
        torch.manual_seed(0)
        self.code, self.calls = code, 0
        self.last, self.first = nn.Linear(4, 4), nn.Linear(4, 4)
        self.blocks = nn.ModuleList(Block(4, 4) for _ in range(4))
        self.scale = nn.Parameter(torch.rand(4) + 0.5)
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        if x.dim() != 2:  # torch.fx cannot trace this.
            raise ValueError("not a matrix")
        return self.last(self.code(self, self.first(x.clone()), x, self.blocks))


def chain(model, h, x, blocks):
    for block in blocks:
        h = block(h)
    return h


def skips(model, h, x, blocks):
    earlier = [h]
    for block in blocks:
        earlier.append(block(sum(earlier) * model.scale + x))
    return torch.stack(earlier).amax(0) + earlier[1].T.sum(0, keepdim=True).T


def in_place(model, h, x, blocks):
    x.mul_(2)
    for block in blocks:
        h += x
        h[:, 0] = h[:, 1].clone()
        h = block(h).clone()
    return h


def branches(model, h, x, blocks):
    for block in blocks:
        with torch.no_grad():
            size, index = h.abs().max(1)
        if size.sum() > 1.7:
            h = block(h) * size.max().item() + index[:, None]
    return blocks[3](h)


def same_noise(model, h, x, blocks):
    """The noise cancels only if every stage has the same."""
    noise, kept = torch.randn(len(x), 4), nn.functional.dropout(torch.ones_like(x))
    h = blocks[0](h) + noise + kept
    return chain(model, h - noise - kept, x, blocks[1:]) + h - noise - kept


def reads_weights(model, h, x, blocks):
    ones = torch.ones(4, device=blocks[3].weight.device, dtype=model.first.weight.dtype)
    h = chain(model, h + model.first.bias[:1], x, blocks)
    return h + ones.to(model.first.bias.device) * blocks[3].weight[0]


def checkpoints(model, h, x, blocks):
    for block in blocks:
        h = checkpoint(block, h, use_reentrant=False)
    return h


class Penalised(Block):
    def forward(self, x):
        return super().forward(x), self.penalty


def returns_side_losses(model, h, x, blocks):
    total = 0
    for block in blocks:
        block.__class__ = Penalised
        h, penalty = block(h)
        total = total + penalty
    return h + total


def pipeline_of(model, **options):
    return isograd.Pipeline(model, mse, 3, 2, **(options or {"split_at": ["blocks.1", "blocks.3"]}))


def expect_same(pipeline, reference):
    loss = pipeline.forward_backward(X.clone(), Y)
    expected = sum(
        mse(reference(x.clone()), y) for x, y in zip(X.chunk(2), Y.chunk(2), strict=True)
    )
    (expected / 2).backward()
    torch.testing.assert_close(loss, expected.detach() / 2)
    for name, parameter in pipeline.named_parameters():
        torch.testing.assert_close(
            {name: parameter.grad}, {name: reference.get_parameter(name).grad}
        )
    torch.testing.assert_close(pipeline.evaluate(X.clone(), Y), loss)


def test_code_between_the_layers_works_as_in_one_process():
    def run(rank):
        codes = chain, skips, in_place, branches, same_noise, checkpoints, returns_side_losses
        for code in *codes, reads_weights:
            pipeline, reference = pipeline_of(Model(code)), Model(code)
            torch.manual_seed(rank)
            expect_same(pipeline, reference)
        for code in codes:
            pipeline = pipeline_of(Model(code), schedule="interleaved", recompute=True)
            expect_same(pipeline, Model(code))

    run_ranks(3, run)


def test_a_stage_computes_only_its_layers_and_sends_only_what_is_alive(monkeypatch):
    sent = []
    pack = isograd._pipeline_call.pack

    def counting(value):
        message = pack(value)
        sent.append(sum(each is not None and each.shape == (3, 4) for each in message))
        return message

    monkeypatch.setattr(isograd._pipeline_call, "pack", counting)

    def run(rank):
        model, called = Model(chain), []
        for index, block in enumerate(model.blocks):
            block.register_forward_hook(lambda *_, index=index: called.append(index))
        pipeline_of(model).forward_backward(X, Y)
        return called, sent

    # The inputs, and the latest block's result.
    assert run_ranks(3, run) == [([0, 0], [2, 2]), ([1, 2, 1, 2], [2, 2]), ([3, 3], [])]


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def counts(model, h, x, blocks):
    model.calls += 1
    return chain(model, h, x, blocks)


def counts_in_a_buffer(model, h, x, blocks):
    model.count.add_(1)
    return chain(model, h, x, blocks)


def fills_a_tensor(model, h, x, blocks):
    result = torch.zeros(3, 4)
    result[:] = h
    return chain(model, result, x, blocks)


def edits_a_view(model, h, x, blocks):
    view = h[:, :2]
    result = chain(model, h.clone(), x, blocks)
    view.zero_()
    return result + h


def remembers(model, h, x, blocks, memory=[]):  # noqa: B006
    memory.append(h.detach())
    return chain(model, h + memory[0], x, blocks)


def depends_on_the_rank(model, h, x, blocks):
    return chain(model, h.sin() if torch.distributed.get_rank() else h.cos(), x, blocks)


REFUSED = [
    (lambda m, h, x, b: b[0](b[3](h)), r"calls blocks\.0, which is in part 0, after a layer of"),
    (lambda m, h, x, b: chain(m, h, x, b) @ m.first.weight, r"'first\.weight' is in part 0"),
    (lambda m, h, x, b: chain(m, h, x, b) + b[0].penalty, r"'blocks\.0\.penalty' is set by"),
    (lambda m, h, x, b: b[0](h, notes=[]), r"blocks\.0 changes its argument notes"),
    (lambda m, h, x, b: chain(m, h * random.random(), x, b), "random numbers"),
    (lambda m, h, x, b: chain(m, Doubling.apply(h), x, b), "autograd Function"),
    (lambda m, h, x, b: checkpoint(b[0], h, use_reentrant=True), "use_reentrant=False"),
    (counts, "changes 'calls' outside its layers"),
    (counts_in_a_buffer, "changes 'count' outside its layers"),
    (fills_a_tensor, "__setitem__ changes its argument 1"),
    (edits_a_view, "a view of that tensor"),
    (remembers, "from one call to the next"),
    (depends_on_the_rank, "reached sin, where the previous stage had reached cos"),
]


def test_what_a_stage_cannot_replay_is_refused_on_all_ranks():
    def run(rank):
        for code, cause in REFUSED:
            model = Model(code)
            pipeline = pipeline_of(model)
            with pytest.raises(isograd.StepAbortedError, match=cause):
                pipeline.forward_backward(X, Y)
            model.code = chain
            expect_same(pipeline, Model(chain))

        with pytest.raises(isograd.StepAbortedError, match="different modes"):
            pipeline.train(rank == 0).evaluate(X, Y)

        model = Model(chain)
        pipeline = isograd.Pipeline(model, lambda *a: mse(*a) + model.blocks[0].penalty)
        with pytest.raises(isograd.StepAbortedError, match=r"'blocks\.0\.penalty' is set by"):
            pipeline.evaluate(X, Y)

        with pytest.raises(isograd.UsageError, match="compiled as a whole"):
            pipeline_of(torch.compile(Model(chain), backend="eager"), balance=[2, 2, 2])

        # One rank has both parts here.
        pipeline = isograd.Pipeline(Model(REFUSED[1][0]), mse, 1, schedule="interleaved")
        with pytest.raises(isograd.StepAbortedError, match=REFUSED[1][1]):
            pipeline.forward_backward(X, Y)

    run_ranks(3, run)


def test_the_remedies_for_a_foreign_weight_and_an_early_layer():
    def tied():
        model = Model(lambda m, h, x, b: chain(m, h, x, b) @ m.first.weight)
        model.last.weight = model.first.weight
        return model

    def run(rank):
        expect_same(pipeline_of(tied()), tied())
        code = REFUSED[0][0]
        expect_same(pipeline_of(Model(code), split_at=["blocks.0", "last"]), Model(code))

    run_ranks(3, run)


class Traceable(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.last(self.first(x))

    def save_pretrained(self): ...


def test_chains_and_traced_models_also_come_from_the_meta_device():
    def run(rank):
        for factory in Traceable, lambda: [nn.Linear(4, 4), nn.Linear(4, 4)]:
            with torch.device("meta"):
                model = factory()
            pipeline = isograd.Pipeline(model, mse)
            layers = list(model.children()) if factory is Traceable else model
            assert [each.weight.is_meta for each in layers] == [rank == 1, rank == 0]
            assert 0 < layers[rank].weight.abs().max() <= 0.5
            assert pipeline.forward_backward(X, Y).isfinite()
            if factory is Traceable:
                assert type(pipeline._unsplit) is Traceable
                assert all(each.is_meta for each in pipeline._unsplit.parameters())
            else:
                assert pipeline._unsplit is None

    run_ranks(2, run)
