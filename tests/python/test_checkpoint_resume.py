"""Training goes on from a checkpoint as if it had not stopped, however it is sharded."""

import contextlib
import gc
import subprocess
import time
import warnings

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

import isograd
from ranks import run_ranks

LEVELS = [0, 1, 2, 3]


class Trainer:
    """Level 0 shards nothing, and None is one process. The global batch is always the same."""

    def __init__(self, make, level, kind=torch.optim.AdamW, groups=nn.Module.parameters, **options):
        torch.manual_seed(0)
        self.level = level
        self.model = self.plain = make()
        options = {"lr": 0.05} | options
        if level:
            self.optimizer = isograd.ShardedOptimizer(groups(self.plain), kind, **options)
        else:
            self.optimizer = kind(groups(self.plain), **options)
        if level in (0, 1):
            self.model = isograd.DistributedDataParallel(self.plain)
        elif level:
            listed = self.plain.children() if level == 3 else ()
            self.model = isograd.ShardedDataParallel(self.plain, self.optimizer, listed)

    def step(self, number, clip=None):
        batch = torch.randn(12, 40, generator=torch.Generator().manual_seed(number))
        if self.level is not None:
            batch = batch.chunk(dist.get_world_size())[dist.get_rank()]
        self.optimizer.zero_grad()
        self.model(batch.to(next(self.plain.parameters()).dtype)).sin().mean().backward()
        if clip and self.level:
            self.optimizer.clip_grad_norm(clip)
        elif clip:
            nn.utils.clip_grad_norm_(self.plain.parameters(), clip)
        self.optimizer.step()

    def save(self, path, **more):
        isograd.save(path, self.model, self.optimizer, **more)

    def load(self, path):
        return isograd.load(path, self.model, self.optimizer)

    def assert_equals(self, other, tolerance=1e-9):
        torch.testing.assert_close(
            self.plain.state_dict(), other.plain.state_dict(), rtol=tolerance, atol=tolerance
        )


def layers():
    return nn.Sequential(nn.Linear(40, 90), nn.Tanh(), nn.Linear(90, 3)).double()


def check_resuming(path, level, sizes, levels, make=layers, before=2, clip=None, **options):
    """Saves on `sizes[0]` ranks, and resumes on each other size at each of `levels`."""

    def trained(level, steps):
        trainer = Trainer(make, level, **options)
        for number in range(steps):
            trainer.step(number, clip)
        return trainer

    def resume(rank):
        warnings.simplefilter("error")
        reference = trained(None, before + 2)
        for each in levels:
            trainer = trained(each, 1)
            strides = [parameter.stride() for parameter in trainer.plain.parameters()]
            start = trainer.load(path)
            trainer.step(start, clip)
            trainer.step(start + 1, clip)
            trainer.assert_equals(reference)
            assert [parameter.stride() for parameter in trainer.plain.parameters()] == strides

    run_ranks(sizes[0], lambda rank: trained(level, before).save(path, extra=before))
    for size in sizes[1:]:
        run_ranks(size, resume)


@pytest.mark.parametrize("level", LEVELS)
def test_resumes_on_any_number_of_ranks_at_any_level(tmp_path, level):
    check_resuming(tmp_path, level, [2, 3, 1], [None, *LEVELS])


@pytest.mark.parametrize("kind", [torch.optim.RMSprop, torch.optim.Adamax, torch.optim.Adafactor])
def test_resumes_other_optimizers(tmp_path, kind):
    check_resuming(tmp_path, 2, [3, 2], [None, 1, 3], kind=kind)


@pytest.mark.parametrize("level", LEVELS)
def test_a_checkpoint_from_before_the_first_step_has_no_state(tmp_path, level):
    check_resuming(tmp_path, level, [2, 2], [level], before=0, weight_decay=0.3)


def odd_layouts():
    convolutions = [nn.Conv2d(2, 30, 3), nn.Conv2d(30, 20, 1)]
    model = nn.Sequential(
        nn.Unflatten(1, (2, 4, 5)), *convolutions, nn.Flatten(), nn.Linear(120, 7)
    )
    model.double().to(memory_format=torch.channels_last)
    model[4].weight = nn.Parameter(model[4].weight.detach().t().contiguous().t())
    return model


@pytest.mark.parametrize("level", LEVELS)
def test_keeps_strides(tmp_path, level):
    check_resuming(tmp_path, level, [2, 3], [None, level], make=odd_layouts, fused=True)


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = nn.Parameter(torch.tensor(1.5, dtype=torch.double))

    def forward(self, values):
        return values * self.factor


@pytest.mark.parametrize("level", LEVELS)
def test_a_group_may_have_one_scalar(tmp_path, level):
    def groups(model):
        return [{"params": model[:3].parameters()}, {"params": [model[3].factor], "lr": 0.3}]

    def make():
        return layers().append(Scale())

    check_resuming(tmp_path, level, [4, 4], [level], make=make, clip=0.01, groups=groups)


@pytest.mark.parametrize("level", LEVELS[1:])
def test_weights_loaded_alone_are_not_undone_by_master_weights(tmp_path, level):
    def make():
        return layers().bfloat16()

    saved = Trainer(make, None)
    saved.step(5)
    isograd.save(tmp_path, saved.model)

    def run(rank):
        trainer = Trainer(make, level, lr=0.0)
        trainer.step(0)
        isograd.load(tmp_path, trainer.model)
        trainer.step(1)
        trainer.assert_equals(saved, tolerance=0)

    run_ranks(2, run)


@pytest.mark.parametrize("level", LEVELS[1:])
def test_master_weights_are_restored(tmp_path, level):
    def run(rank):
        first, second = (Trainer(lambda: layers().bfloat16(), level, lr=2e-4) for _ in range(2))
        for number in range(3):
            first.step(number)
        first.save(tmp_path)
        second.load(tmp_path)
        for number in range(3, 6):
            first.step(number)
            second.step(number)
        second.assert_equals(first, tolerance=0)

    run_ranks(2, run)


def tied_and_frozen():
    model = nn.Sequential(nn.Linear(40, 40), nn.BatchNorm1d(40), nn.Linear(40, 40))
    model[2].weight = model[0].weight
    model[1].requires_grad_(False)
    return model


@pytest.mark.parametrize("level", LEVELS)
def test_an_export_loads_strictly_into_a_plain_model(tmp_path, level):
    def run(rank):
        trainer = Trainer(tied_and_frozen, level)
        trainer.step(0)
        trainer.save(tmp_path / "checkpoint")
        return {name: value.tolist() for name, value in trainer.plain.state_dict().items()}

    expected = run_ranks(3, run)[0]
    file = tmp_path / "model.safetensors"
    subprocess.run(["isograd", "export", tmp_path / "checkpoint", file], check=True)
    model = tied_and_frozen()
    model.load_state_dict(safetensors.torch.load_file(file), strict=True)
    assert {name: value.tolist() for name, value in model.state_dict().items()} == expected
    with safetensors.safe_open(file, "pt") as opened:
        assert opened.metadata()["format"] == "pt"


def test_a_refusal_by_one_ranks_optimizer_changes_no_rank(tmp_path):
    class Picky(torch.optim.AdamW):
        @property
        def state(self):
            if vars(self).pop("refuse", False):
                raise RuntimeError("not today")
            return vars(self)["state"]

        @state.setter
        def state(self, value):
            vars(self)["state"] = value

    def run(rank):
        trainer, reference = Trainer(layers, 0, Picky), Trainer(layers, None)
        trainer.save(tmp_path)
        for each in (trainer, reference):
            each.optimizer.param_groups[0]["lr"] = 0.2
            each.step(0)
        trainer.optimizer.refuse = rank == 1
        with pytest.raises(isograd.Error, match=r"load failed on rank 1: .*not today"):
            trainer.load(tmp_path)
        for each in (trainer, reference):
            each.step(1)
        trainer.assert_equals(reference)

    run_ranks(2, run)


def test_a_group_that_contradicts_the_sharding_is_refused(tmp_path):
    def run(rank):
        own = [dist.new_group([each]) for each in range(2)][rank]
        with pytest.raises(isograd.UsageError, match="the optimizer is sharded over ranks 0 and 1"):
            Trainer(layers, 1).save(tmp_path, process_group=own)

    run_ranks(2, run)


def test_after_a_fatal_error_a_rank_saves_what_it_has_in_full(tmp_path):
    def run(rank):
        reference, *trainers = (Trainer(layers, level) for level in [None, *LEVELS])
        pipelines = [isograd.Pipeline(layers(), nn.functional.mse_loss, stages=n) for n in (1, 2)]
        for trainer in (reference, *trainers):
            trainer.step(0)
        # The barrier keeps the error from reaching a rank that is still in its step.
        with contextlib.suppress(isograd.MismatchError):
            dist.barrier()
            dist.all_reduce(torch.ones(rank + 1))
        path = tmp_path / str(rank)

        def refused(message, *arguments, **more):
            with pytest.raises(isograd.MismatchError, match=f"(?s)differs between .*{message}"):
                isograd.save(path, *arguments, **more)

        refused("shards of '0.weight'", trainers[3].model)
        refused("other stages", pipelines[1])
        refused("Leave rank_state out", trainers[0].model, rank_state=rank)
        for trainer in trainers[1:3]:
            refused("leave the optimizer out", trainer.model, trainer.optimizer)
        assert not path.exists()

        for trainer in trainers[1:3]:
            isograd.save(path, trainer.model)
            resumed = Trainer(layers, None)
            isograd.load(path, resumed.model)
            resumed.assert_equals(reference)
        isograd.save(path, pipelines[0])
        isograd.load(path, resumed.model)
        torch.testing.assert_close(resumed.model.state_dict(), pipelines[0].state_dict())

        # Ranks that give one path take turns.
        trainers[0].save(tmp_path / "both", extra=1)
        step = resumed.load(tmp_path / "both")
        for trainer in (resumed, reference):
            trainer.step(step)
        resumed.assert_equals(reference)

    run_ranks(2, run)


def test_a_half_finished_update_is_not_saved(tmp_path):
    class Failing(torch.optim.RMSprop):
        # The sharded optimizer's constructor makes trial steps.
        is_armed = False

        def step(self):
            super().step()
            if not self.is_armed:
                return
            (tmp_path / f"stepped-{dist.get_rank()}").touch()
            if dist.get_rank() == 1:
                while not (tmp_path / "stepped-0").exists():
                    time.sleep(0.01)
                raise RuntimeError("no memory")

    def run(rank):
        def refused(*arguments):
            with pytest.raises(isograd.UsageError, match=r"failed while it updated '0\.weight'"):
                isograd.save(path, *arguments)

        trainer, path = Trainer(layers, 1, Failing), tmp_path / str(rank)
        isograd.save(path, layers())
        Failing.is_armed = True
        with pytest.raises(isograd.PeerError, match="no memory"):
            trainer.step(0)
        refused(trainer.model, trainer.optimizer)
        refused(trainer.model)
        model, wrapper = trainer.plain, trainer.model
        del trainer
        gc.collect()
        refused(model)
        isograd.load(path, wrapper)
        isograd.save(path, wrapper)

    run_ranks(2, run)
