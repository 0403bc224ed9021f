"""isograd.clip_grad_norm. tests/python/combinations has it with pipelines and loss scalers."""

import math

import pytest
import torch
from torch import nn, optim
from torch.distributed.algorithms.join import Join
from torch.testing import assert_close

import isograd
from ranks import run_ranks
from sharded import WIDTH, Stack, loss_of, rows


def built():
    """Layer c is tied to layer a, and nothing uses layer e."""
    torch.manual_seed(0)
    module = Stack("abcde")
    module["c"].weight = module["a"].weight
    return module


def wrap(module, level):
    """Returns two optimizers too, neither of which has layer d."""
    first = [*module["a"].parameters(), module["c"].bias]
    second = [*module["b"].parameters(), *module["e"].parameters()]
    kind = optim.SGD if level == 0 else sharded_sgd
    optimizers = [kind(first, lr=1), kind(second, lr=1)]
    if level < 2:
        return isograd.DistributedDataParallel(module), optimizers
    units = module.children() if level == 3 else ()
    return isograd.ShardedDataParallel(module, optimizers, units), optimizers


def sharded_sgd(parameters, **options):
    return isograd.ShardedOptimizer(parameters, optim.SGD, **options)


def step_alone(reference, ranks, size, step, norm_type, part=None):
    reference.zero_grad()
    for rank in ranks:
        (loss_of(reference, rank, step, "abcd") / size).backward()
    clipped = reference[part] if part else reference
    norm = nn.utils.clip_grad_norm_(clipped.parameters(), 0.01, norm_type)
    assert norm > 0.02
    optim.SGD([p for name, p in reference.named_parameters() if name[0] != "d"], lr=1).step()
    return norm


@pytest.mark.parametrize("level", range(4))
def test_every_gradient_counts_once_at_every_level(level):
    def run(rank):
        reference, module = built(), built()
        model, optimizers = wrap(module, level)
        norms = []
        for step, (norm_type, part) in enumerate(
            [(2, None), (1, None), (math.inf, None), (2, "b")]
        ):
            model.zero_grad()
            loss_of(model, rank, step, "abcd").backward()
            norms.append(isograd.clip_grad_norm(module[part] if part else model, 0.01, norm_type))
            for optimizer in optimizers:
                optimizer.step()
            assert_close(norms[-1], step_alone(reference, range(3), 3, step, norm_type, part))
            assert_close(module["d"].weight.grad, reference["d"].weight.grad)
            assert_close(module.state_dict(), reference.state_dict())
        return [norm.item() for norm in norms]

    first, *others = run_ranks(3, run)
    assert others == [first, first]


@pytest.mark.parametrize("level", range(4))
def test_ranks_that_have_joined_clip_alike(level):
    def run(rank):
        reference, module = built(), built()
        model, optimizers = wrap(module, level)
        with Join([model, *optimizers] if level else [model]):
            for step in range(rank + 1):
                model.zero_grad()
                loss_of(model, rank, step, "abcd").backward()
                isograd.clip_grad_norm(model, 0.01)
                for optimizer in optimizers:
                    optimizer.step()
        for step in range(3):
            step_alone(reference, range(step, 3), 3, step, 2)
        assert_close(module.state_dict(), reference.state_dict())

    run_ranks(3, run)


def test_a_model_may_hold_several_wrappers():
    def run(rank):
        references, modules = [built(), built(), built()], [built(), built(), built()]
        wrapped = [wrap(module, level) for module, level in zip(modules, (3, 0, 2), strict=True)]
        models = nn.ModuleList(model for model, _ in wrapped)
        for step, (model, reference) in enumerate(zip(models, references, strict=True)):
            loss_of(model, rank, step).backward()
            ((loss_of(reference, 0, step) + loss_of(reference, 1, step)) / 2).backward()
        expected = nn.utils.clip_grad_norm_(nn.ModuleList(references).parameters(), 0.01)
        assert_close(isograd.clip_grad_norm(models, 0.01), expected)
        assert_close(isograd.clip_grad_norm(models, math.inf), torch.tensor(0.01))

    run_ranks(2, run)


def test_a_plain_model_needs_no_job():
    def run(rank):
        table = nn.Embedding(5, 2, sparse=True)
        assert isograd.clip_grad_norm(table, 1) == 0
        table(torch.tensor([1, 1, 3])).sum().backward()
        assert_close(isograd.clip_grad_norm(table, 1), torch.tensor(10.0).sqrt())
        assert_close(table.weight.grad.to_dense().norm(), torch.tensor(1.0))

    run_ranks(1, run, backend=None)


def test_what_has_no_one_norm_is_refused():
    def run(rank):
        def refused(message, *arguments):
            with pytest.raises(isograd.UsageError, match=message):
                isograd.clip_grad_norm(*arguments)

        model, _optimizers = wrap(built(), 2)
        refused("takes the model itself, but got a generator", model.parameters(), 1)
        refused("positive norm_type", model, 1, 0)
        refused("max_norm of 0 or more", model, -1)
        with model.no_sync():
            loss_of(model, rank).backward()
        refused("under no_sync", model, 1)

        module = built()
        module._ddp_params_and_buffers_to_ignore = ["d.bias"]
        model = isograd.DistributedDataParallel(module)
        refused("ignores d.bias", model, 1)
        refused("averages only some", module, 1)
        isograd.clip_grad_norm(module["a"], 1)
        module["d"].bias.requires_grad_(False)
        isograd.clip_grad_norm(model, 1)

        layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
        pipeline = isograd.Pipeline(layers, nn.functional.mse_loss)
        pipeline.forward_backward(rows(0), rows(1))
        refused("Give clip_grad_norm the pipeline", layers, 1)
        assert isograd.clip_grad_norm(pipeline, math.inf) == pipeline.clip_grad_norm(math.inf)

    run_ranks(2, run)
