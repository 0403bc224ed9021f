"""Programs that would treat a slice as a whole tensor, or the reverse."""

import pytest
import torch
from torch import nn
from torch.nn.utils import get_total_norm
from torch.testing import assert_close

import isograd
from ranks import run_ranks

PLAN = {"0": "colwise", "2": "rowwise"}
INPUTS = torch.arange(40.0).sin().view(5, 8)


def mlp(width=12):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, 8))


def test_an_edit_to_an_old_state_dict_does_not_undo_the_training():
    def run(rank):
        model, twin = isograd.tensor_parallel(mlp(), PLAN), mlp()
        entry = model.state_dict()["0.weight"]
        for each in (model, twin):
            each(INPUTS).sum().backward()
            torch.optim.SGD(each.parameters(), lr=0.5).step()
        entry.clamp_(-10, 10)
        with pytest.warns(UserWarning, match="does not reach the model"):
            assert_close(model(INPUTS), twin(INPUTS))

    run_ranks(2, run)


def test_loading_tensors_with_the_shapes_of_slices_draws_a_warning():
    def run(rank):
        model = isograd.tensor_parallel(mlp(), PLAN)
        with pytest.warns(UserWarning, match="the shape of a slice"):
            model.load_state_dict(mlp(6).state_dict())

    run_ranks(2, run)


def test_the_norm_covers_views_of_gradients_and_warns_of_copies():
    def run(rank):
        both = isograd.tensor_parallel(mlp(), PLAN), mlp()
        for each in both:
            each(INPUTS).sum().backward()
        assert_close(*(get_total_norm(p.grad.flatten() for p in x.parameters()) for x in both))
        with pytest.warns(UserWarning, match="not copies"):
            get_total_norm(each.grad.clone() for each in both[0].parameters())

    run_ranks(2, run)


def test_the_split_cross_entropy_refuses_the_logits_of_a_whole_head():
    def run(rank):
        logits, target = isograd.tensor_parallel(mlp(), PLAN)(INPUTS), torch.arange(5)
        with pytest.raises(isograd.UsageError, match="the same logits on all ranks"):
            isograd.vocab_parallel_cross_entropy(logits, target)
        # A split head that starts at zero gives those too.
        loss = isograd.vocab_parallel_cross_entropy(torch.zeros(5, 8), target)
        assert_close(loss, torch.tensor(16.0).log())

    run_ranks(2, run)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, _, self.down = mlp()
        self.slopes = nn.Parameter(torch.arange(12.0), requires_grad=False)

    def forward(self, x):
        return self.down(self.up(x) * self.slopes)


def test_a_buffer_that_was_split_by_hand_is_refused_and_a_frozen_parameter_works():
    def run(rank):
        plan = {"up": "colwise", "down": "rowwise", "slopes": "colwise"}
        assert_close(isograd.tensor_parallel(Scaled(), plan)(INPUTS), Scaled()(INPUTS))
        model = isograd.tensor_parallel(mlp(), PLAN)
        model.register_buffer("slopes", torch.arange(12.0).chunk(2)[rank])
        with pytest.raises(isograd.MismatchError, match=r"the buffer slopes.*frozen parameter"):
            model(INPUTS)

    run_ranks(2, run)


def test_heads_are_not_divided_if_their_attention_may_be_whole():
    def run(rank):
        block = nn.Module()
        block.n_heads, block.qkv = 4, nn.Parameter(torch.ones(8, 24))
        block.up, _, block.down = mlp()
        with pytest.raises(isograd.UsageError, match=r"n_heads.*qkv.*a module of their own"):
            isograd.tensor_parallel(block, {"up": "colwise", "down": "rowwise"})
        del block.up, block.down
        block.mlp = mlp()
        isograd.tensor_parallel(block, {f"mlp.{name}": style for name, style in PLAN.items()})
        assert block.n_heads == 4

    run_ranks(2, run)
