"""ElasticTrainer with no faults: the same bits on any ranks, and what it refuses."""

import copy
import random

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import isograd
from elastic import WIDTH, Model, Program, alone, bits, rows, run


def contents(path):
    """A trainer's checkpoint, through a plain model and optimizer."""
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters())
    isograd.load(path, model, optimizer)
    states = optimizer.state_dict()["state"]
    return bits(model.state_dict() | {(i, k): v for i in states for k, v in states[i].items()})


@pytest.mark.parametrize(
    ("size", "level", "transport"),
    [
        *((size, level, "auto") for size in (2, 3, 5) for level in (0, 2, 3)),
        (3, 1, "auto"),
        (1, 3, "auto"),
        (3, 0, "gloo"),
        (3, 3, "gloo"),
    ],
)
def test_weights_buffers_state_and_losses_have_the_same_bits_on_any_ranks(
    tmp_path, size, level, transport
):
    def train(level):
        program = Program(level).train(3)
        isograd.save(tmp_path / f"{program.trainer.size}-{level}", program.trainer)
        return program.result(), program.losses

    (expected,) = run(tmp_path, 1, lambda rank: train(0))
    outcomes = run(tmp_path, size, lambda rank: train(level), ISOGRAD_TRANSPORT=transport)
    assert outcomes == [expected] * size
    assert contents(tmp_path / f"{size}-{level}") == contents(tmp_path / "1-0")


def against_plain_loop(model, make_optimizer, loss_of, level, microbatches=5):
    """Trains a copy of `model` in a plain loop too, and expects the same bits."""
    plain = copy.deepcopy(model)
    optimizer, plain_optimizer = make_optimizer(model), make_optimizer(plain)
    trainer = isograd.ElasticTrainer(model, optimizer, microbatches, sharding=level)
    for step in range(3):
        loss = trainer.step(lambda step, index: loss_of(model, step, index))
        plain_optimizer.zero_grad()
        losses = [loss_of(plain, step, index) for index in range(microbatches)]
        for each in losses:
            (each / microbatches).backward()
        plain_optimizer.step()
        assert loss == torch.tensor(sum(each.item() for each in losses) / microbatches)
    assert bits(model.state_dict()) == bits(plain.state_dict())
    return optimizer, plain_optimizer


def plain_loss(model, step, index):
    return model(rows(step, index), index).square().mean()


OPTIMIZERS = {
    "AdamW": lambda model: torch.optim.AdamW(model.parameters(), 0.01, fused=True),
    "SGD": lambda model: torch.optim.SGD(
        [{"params": model.blocks.parameters(), "lr": 0.3}, {"params": model.head.parameters()}],
        0.1,
        momentum=0.9,
        fused=True,
    ),
    "RMSprop": lambda model: torch.optim.RMSprop(model.parameters()),
    "Adagrad": lambda model: torch.optim.Adagrad(model.parameters()),
    "Adafactor": lambda model: torch.optim.Adafactor(model.parameters()),
}


@pytest.mark.parametrize("level", [0, 2, 3])
def test_those_are_the_bits_of_a_plain_accumulating_loop(tmp_path, level):
    def train(rank):
        for make in OPTIMIZERS.values():
            against_plain_loop(Model(random=False), make, plain_loss, level)
        return True

    assert run(tmp_path, 3, train) == [True] * 3


@pytest.mark.parametrize("level", [2, 3])
def test_a_tiny_llama_with_tied_weights_and_checkpointing_equals_a_plain_loop(tmp_path, level):
    def loss_of(model, step, index):
        tokens = (rows(step, index)[:, :12].abs() * 20).long().clamp(max=99)
        return model(input_ids=tokens, labels=tokens).loss

    config = transformers.LlamaConfig(
        vocab_size=100,
        hidden_size=64,
        intermediate_size=160,
        num_hidden_layers=2,
        num_attention_heads=4,
        tie_word_embeddings=True,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config).train()
    model.gradient_checkpointing_enable()

    def train(rank):
        against_plain_loop(model, OPTIMIZERS["AdamW"], loss_of, level)
        return True

    assert run(tmp_path, 3, train) == [True] * 3


class Unusual(nn.Module):
    """Has large gradients that come twice, other strides, 16 bits, and a sparse gradient."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.twice = nn.Linear(600, 600)
        self.words = nn.Embedding(50, 600, sparse=True)
        self.conv = nn.Conv2d(24, 40, 3).to(memory_format=torch.channels_last)
        self.narrow = nn.Linear(600, 30).bfloat16()
        self.frozen = nn.Linear(30, 200).requires_grad_(False)
        self.empty = nn.Parameter(torch.zeros(0))
        self.scale = nn.Parameter(torch.tensor(1.0))

    def forward(self, index):
        x = self.words(torch.tensor([index, 7, 7])) * self.scale * random.random()
        for _ in range(2):
            x = checkpoint(self.twice, x, use_reentrant=True).tanh()
        image = self.conv(x.view(3, 24, 5, 5)).square().mean()
        return image + self.frozen(self.narrow(x.bfloat16()).float()).square().mean()


@pytest.mark.parametrize(("size", "level"), [(2, 0), (3, 2), (4, 3)])
def test_an_unusual_model_has_the_same_bits_too_and_resumes_with_them(tmp_path, size, level):
    def train(level, resumes):
        model = Unusual()
        trainer = isograd.ElasticTrainer(
            model, torch.optim.AdamW(model.parameters()), 3, sharding=level
        )
        if resumes:
            isograd.load(tmp_path / "saved", trainer)
        while trainer.steps < 4:
            trainer.step(lambda step, index: model(index), max_norm=0.1)
            if trainer.steps == 2:
                isograd.save(tmp_path / "saved", trainer)
        return bits(model.state_dict())

    (expected,) = run(tmp_path, 1, lambda rank: train(0, False))
    assert expected != bits(Unusual().state_dict())
    assert run(tmp_path, size, lambda rank: train(level, False)) == [expected] * size
    assert run(tmp_path, 3, lambda rank: train(3 - level, True)) == [expected] * 3


def test_clipping_counts_and_buffers_follow_their_rules(tmp_path):
    def train(rank):
        program = Program(2, optimizer=torch.optim.SGD, lr=1.0)
        program.model.dropout.p = 0
        plain = copy.deepcopy(program.model)
        before = torch.get_rng_state(), random.getstate()

        def loss_of(step, index):
            return (torch.tensor(torch.nan), 0) if index == 3 else program.loss_of(step, index)

        loss = program.trainer.step(loss_of, max_norm=0.01)
        assert torch.equal(before[0], torch.get_rng_state())
        assert before[1] == random.getstate()

        squares = []
        for index in range(3):
            x = rows(0, index)
            squares.append((plain(x, index) - x[:, :3]).square())
            if index == 0:
                buffers = copy.deepcopy(plain.norm.state_dict())
        expected = torch.cat(squares).mean()
        expected.backward()
        assert nn.utils.clip_grad_norm_(plain.parameters(), 0.01) > 0.01
        plain.norm.load_state_dict(buffers)
        torch.optim.SGD(plain.parameters(), 1.0).step()
        torch.testing.assert_close(loss, expected)
        torch.testing.assert_close(
            program.model.state_dict(), plain.state_dict(), rtol=0, atol=1e-7
        )
        return True

    assert run(tmp_path, 2, train) == [True] * 2


def test_each_micro_batch_and_seed_draws_other_numbers(tmp_path):
    def draws(seed):
        program, seen = Program(seed=seed), []

        def loss_of(step, index):
            seen.extend([torch.rand(()).item(), random.random()])
            return program.loss_of(step, index)

        program.train(2, loss_of)
        return seen

    (seen,) = run(tmp_path, 1, lambda rank: draws(0) + draws(1))
    assert len(set(seen)) == 32


@pytest.mark.parametrize("level", [0, 3])
def test_an_exception_reaches_all_ranks_and_changes_nothing(tmp_path, level):
    def train(rank):
        program, calls = Program(level).train(1), []

        def fail(*_):
            raise KeyError("no such sample")

        def loss_of(step, index):
            calls.append(index)
            loss, count = program.loss_of(step, index)
            if index == 1:
                loss.register_hook(fail) if level else fail()
            return loss, count

        kind = KeyError if rank == 1 else isograd.StepAbortedError
        with pytest.raises(kind, match="no such sample"):
            program.trainer.step(loss_of)
        assert calls == [rank]
        return program.train(3).result()

    assert run(tmp_path, 3, train) == [alone(tmp_path, 3)] * 3


def test_at_level_3_one_rank_may_evaluate_and_all_may_load_a_state_dict(tmp_path):
    def train(level):
        program = Program(level)
        program.model.load_state_dict({k: v * 2 for k, v in Model().state_dict().items()})
        program.train(1)
        output = None
        if program.trainer.rank == 0:
            with torch.no_grad():
                output = program.model.eval()(rows(9, 1), 1).tolist()
        program.model.train()
        if level == 3:
            with pytest.raises(RuntimeError, match="is sharded"):
                program.model.head.weight.sum()
            with pytest.raises(RuntimeError, match="inference tensor"):
                program.model.state_dict()["head.weight"].zero_()
        return output, program.train(2).result()

    ((output, weights),) = run(tmp_path, 1, lambda rank: train(0))
    assert run(tmp_path, 3, lambda rank: train(3)) == [(output, weights), *[(None, weights)] * 2]


def test_the_optimizer_shows_its_whole_state_or_raises(tmp_path):
    def train(rank):
        for name in ("AdamW", "RMSprop"):
            model = Model(random=False)
            ours, plain = against_plain_loop(model, OPTIMIZERS[name], plain_loss, 0)
            with pytest.raises(isograd.UsageError, match=r"Use trainer\.step"):
                ours.step()
        program = Program(0).train(2)
        assert program.optimizer.state_dict()["state"][1]["step"] == 2
        assert program.optimizer.state[program.model.head.weight]["exp_avg"].shape == (3, WIDTH)
        with pytest.raises(isograd.UsageError, match=r"isograd\.load"):
            program.optimizer.load_state_dict(plain.state_dict())
        sharded = Program(1).train(1)
        with pytest.raises(isograd.UsageError, match=r"isograd\.save"):
            sharded.optimizer.state_dict()
        with pytest.raises(isograd.UsageError, match="has made another"):
            program.train(3)
        return True

    assert run(tmp_path, 2, train) == [True] * 2


def test_ranks_that_differ_get_a_mismatch_error(tmp_path):
    def skip_scheduler(rank):
        program = Program().train(1)
        program.optimizer.param_groups[0]["lr"] += rank
        program.train(2)

    def save_on_one(rank):
        program = Program()
        isograd.save(tmp_path / "one", program.trainer) if rank else program.train(1)

    for function, message in (
        (lambda rank: Program(microbatches=2 + rank), "rank 1 has 3 micro-batches"),
        (skip_scheduler, "step the scheduler on all"),
        (save_on_one, "rank 0 is in step, rank 1 in save"),
    ):
        for outcome in run(tmp_path, 2, function):
            assert outcome.kind == "MismatchError", outcome
            assert message in outcome.message


def test_a_load_that_does_not_fit_changes_nothing(tmp_path):
    def train(rank):
        program = Program(3).train(1)
        other = nn.Linear(2, 2)
        if rank == 0:
            isograd.save(tmp_path / "other", other, torch.optim.AdamW(other.parameters()))
        dist.barrier()
        with pytest.raises(isograd.UsageError, match="does not fit"):
            isograd.load(tmp_path / "other", program.trainer)
        isograd.save(tmp_path / "own", program.trainer)
        with pytest.raises(isograd.UsageError, match="Load into the trainer"):
            isograd.load(tmp_path / "own", program.model)
        return program.train(3).result()

    assert run(tmp_path, 3, train) == [alone(tmp_path, 3)] * 3


def test_what_it_cannot_train_is_refused(tmp_path):
    class Custom(torch.optim.SGD):
        pass

    def refused(message, model=None, optimizer=torch.optim.SGD, microbatches=2, **options):
        model = Model() if model is None else model
        with pytest.raises(isograd.UsageError, match=message):
            isograd.ElasticTrainer(model, optimizer(model.parameters()), microbatches, **options)

    def refuse_all(rank):
        refused("from 1 to", microbatches=0)
        refused("from 0 to 3", sharding="2")
        refused("a sharding of 0", optimizer=Custom, sharding=1)
        refused("needs a closure", optimizer=torch.optim.LBFGS)
        refused("load_state_dict", state={"epoch": 3})
        refused("with memory", Model().to("meta"))
        refused("SyncBatchNorm", nn.SyncBatchNorm(3))
        isograd.init()
        refused("Remove the call of init")
        pipeline = isograd.Pipeline(nn.Sequential(nn.Linear(2, 2)), nn.functional.mse_loss)
        split = nn.Sequential(nn.Linear(2, 2))
        isograd.tensor_parallel(split, {"0": "colwise"})
        dist.destroy_process_group()
        refused("does not take a Pipeline", pipeline)
        refused("does not take a tensor-parallel model", split)

        for level in (0, 3):
            model = nn.Embedding(4, 4, max_norm=0.1)
            optimizer = (torch.optim.SGD if level else Custom)(model.parameters())
            trainer = isograd.ElasticTrainer(model, optimizer, 2, sharding=level)
            with pytest.raises(isograd.UsageError, match="loss_of has changed weight"):
                trainer.step(lambda step, index, model=model: model(torch.tensor(1)).sum())
        program = Program()
        with pytest.raises(isograd.UsageError, match="count for only one"):
            program.trainer.step(lambda step, i: (program.loss_of(step, i)[0], i or None))
        program.model.double()
        with pytest.raises(isograd.UsageError, match="resized or converted"):
            program.train(1)
        return True

    assert run(tmp_path, 1, refuse_all) == [True]


def test_a_gradient_that_the_optimizer_has_no_use_for_draws_one_warning(tmp_path, capfd):
    def train(rank):
        model = Model()
        trainer = isograd.ElasticTrainer(model, torch.optim.SGD(model.head.parameters()), 2)
        trainer.step(lambda step, index: plain_loss(model, step, index))
        return True

    assert run(tmp_path, 1, train) == [True]
    (line,) = capfd.readouterr().err.splitlines()
    assert "blocks.0.weight gets a gradient, but the ElasticTrainer's optimizer" in line


def test_weights_without_an_optimizer_are_loaded_before_the_constructor(tmp_path):
    saved = Model()
    nn.init.ones_(saved.head.weight)
    isograd.save(tmp_path / "weights", saved)

    def load(rank):
        model = Model()
        isograd.load(tmp_path / "weights", model)
        trainer = isograd.ElasticTrainer(model, torch.optim.SGD(model.parameters()), 2, sharding=3)
        with pytest.raises(isograd.UsageError, match="before making the ElasticTrainer"):
            isograd.load(tmp_path / "weights", trainer)
        return bits(model.state_dict())

    assert run(tmp_path, 2, load) == [bits(saved.state_dict())] * 2
