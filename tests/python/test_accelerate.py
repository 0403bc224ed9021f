"""isograd's Accelerator, against Accelerate's own in one process."""

import contextlib
import copy
import functools
import warnings

import accelerate
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from accelerate.utils import (
    DataLoaderConfiguration,
    DDPCommunicationHookType,
    DistributedDataParallelKwargs,
    ProjectConfiguration,
)
from torch import nn
from torch.utils.data import DataLoader

import isograd
from frameworks import (
    ADAM,
    MAX_NORM,
    MICRO_BATCHES,
    ROWS_PER_STEP,
    LanguageModel,
    alone,
    assert_close,
    every_level,
    expect_level,
    launch,
    model_on,
    rows,
    warm_up,
    weights_of,
)
from isograd.accelerate import Accelerator


def make(level, **options):
    """Accelerate's own class if `level` is None. A loader's batch is split among the ranks."""
    options.setdefault("dataloader_config", DataLoaderConfiguration(split_batches=True))
    if level is None:
        return accelerate.Accelerator(cpu=True, **options)
    return Accelerator(sharding=level, **options)


def loader_of(steps):
    data = rows(4 * ROWS_PER_STEP)[steps.start * ROWS_PER_STEP : steps.stop * ROWS_PER_STEP]
    return DataLoader(data, ROWS_PER_STEP // MICRO_BATCHES)


def train(accelerator, model, optimizers, loader, scheduler=None):
    """Returns the gradients' norms."""
    norms = []
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch)["loss"])
            if accelerator.sync_gradients:
                norms.append(float(accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)))
            for optimizer in optimizers:
                optimizer.step()
            if scheduler:
                scheduler.step()
            if accelerator.sync_gradients:
                model.zero_grad()
    return norms


def run(level, steps, *, device="cpu", load=None, save=None):
    accelerator = make(level, gradient_accumulation_steps=MICRO_BATCHES)
    module = model_on(device)
    optimizer = torch.optim.AdamW(module.parameters(), **ADAM)
    held_out = DataLoader(rows(11, seed=1), 6)
    model, optimizer, loader, held_out, scheduler = accelerator.prepare(
        module, optimizer, loader_of(steps), held_out, warm_up(optimizer)
    )
    if load:
        accelerator.load_state(load)
    with contextlib.nullcontext() if level is None else expect_level(level, module):
        norms = train(accelerator, model, [optimizer], loader, scheduler)
    if save:
        accelerator.save_state(save)
    generated = []
    for batch in held_out:
        own = [accelerator.unwrap_model(model).generate(row)[-1] for row in batch["input_ids"]]
        generated += accelerator.gather_for_metrics(torch.tensor(own)).tolist()
    return weights_of(module), norms, generated


@functools.cache
def expected_run():
    weights, norms, generated = alone(lambda: run(None, range(4)))
    assert min(norms) > MAX_NORM
    return weights, norms, generated


@every_level
def test_it_equals_one_process_through_a_resume_on_fewer_ranks(level, tmp_path):
    weights, norms, generated = expected_run()
    for _, first_norms, _ in launch(3, lambda _: run(level, range(2), save=tmp_path)):
        assert_close(first_norms, norms[:2])
    device = "meta" if level > 1 else "cpu"
    for result in launch(2, lambda _: run(level, range(2, 4), device=device, load=tmp_path)):
        assert_close(result, (weights, norms[2:], generated))


def test_a_state_moves_between_accelerates_own_class_and_any_level(tmp_path):
    alone(lambda: run(None, range(1), save=tmp_path / "1"))
    launch(2, lambda _: run(3, range(1, 3), load=tmp_path / "1", save=tmp_path / "3"))
    assert_close(alone(lambda: run(0, range(3, 4), load=tmp_path / "3"))[0], expected_run()[0])


@pytest.mark.parametrize("level", [2, 3])
def test_optimizers_that_come_after_the_model_are_clipped_together_and_saved(level, tmp_path):
    def main(level):
        accelerator = make(level, gradient_accumulation_steps=MICRO_BATCHES)
        module = LanguageModel()
        model = accelerator.prepare(module)
        # The embedding has no optimizer, but counts in the norm.
        optimizers = [
            accelerator.prepare(torch.optim.AdamW(module.blocks[0].parameters(), **ADAM)),
            accelerator.prepare(torch.optim.SGD(module.blocks[1].parameters(), 1, momentum=0.9)),
        ]
        first, second = accelerator.prepare(loader_of(range(1)), loader_of(range(1, 3)))
        with contextlib.nullcontext() if level is None else expect_level(level, module):
            norms = train(accelerator, model, optimizers, first)
        accelerator.save_state(tmp_path / str(level))
        train(accelerator, model, optimizers, second)
        accelerator.load_state(tmp_path / str(level))
        return norms + train(accelerator, model, optimizers, second), weights_of(module)

    assert_close(launch(2, lambda _: main(level))[1], alone(lambda: main(None)))


@pytest.mark.parametrize("level", [1, 3])
def test_an_overflow_in_float16_skips_the_update_and_the_scheduler(level):
    def main(level):
        accelerator = make(level, mixed_precision="fp16", gradient_accumulation_steps=MICRO_BATCHES)
        # Accelerate does this only on a GPU.
        accelerator.native_amp = True
        accelerator.scaler = torch.amp.GradScaler("cpu", 2.0**40, backoff_factor=2.0**-30)
        module = LanguageModel()
        optimizer = torch.optim.AdamW(module.parameters(), **ADAM)
        model, optimizer, loader, scheduler = accelerator.prepare(
            module, optimizer, loader_of(range(3)), warm_up(optimizer)
        )
        norms = train(accelerator, model, [optimizer], loader, scheduler)
        assert module.dtype_seen == torch.float16
        assert (accelerator.scaler.get_scale(), scheduler.scheduler.last_epoch) == (2**10, 2)
        return norms[1:], weights_of(module)

    actual, expected = launch(2, lambda _: main(level))[0], alone(lambda: main(None))
    torch.testing.assert_close(actual, expected, rtol=1e-2, atol=1e-3)


@every_level
def test_ranks_train_and_generate_on_different_numbers_of_batches(level):
    data = rows(7)

    def main(_rank):
        config = DataLoaderConfiguration()
        accelerator = make(level, dataloader_config=config)
        module = LanguageModel()
        model, optimizer, loader = accelerator.prepare(
            module, torch.optim.SGD(module.parameters(), 1), DataLoader(data)
        )
        with accelerator.join_uneven_inputs([model], even_batches=False):
            train(accelerator, model, [optimizer], loader)
        with accelerator.join_uneven_inputs([model], even_batches=False):
            generated = [module.generate(batch["input_ids"][0]) for batch in loader]
        return weights_of(module), generated

    module = LanguageModel()
    optimizer = torch.optim.SGD(module.parameters(), 1)
    for start in range(0, len(data), 3):
        optimizer.zero_grad()
        for batch in DataLoader(data[start : start + 3]):
            (module(**batch)["loss"] / 3).backward()
        nn.utils.clip_grad_norm_(module.parameters(), MAX_NORM)
        optimizer.step()
    generated = [module.generate(row["input_ids"]) for row in data]
    assert len({len(each) for each in generated[:3]}) > 1
    for rank, result in enumerate(launch(3, main)):
        assert_close(result[0], module.state_dict())
        assert result[1] == generated[rank::3]


def test_at_level_3_one_rank_gets_the_weights_or_generates_inside_gathered(tmp_path):
    plain, prompt = LanguageModel(), rows(1)[0]["input_ids"]

    def main(rank):
        accelerator = make(3)
        model = accelerator.prepare(LanguageModel())
        with model.gathered():
            assert rank or model.module.generate(prompt) == plain.generate(prompt)
        assert_close(accelerator.get_state_dict(model), {} if rank else plain.state_dict())
        accelerator.save_model(model, tmp_path)

    launch(2, main)
    saved = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert_close(saved | {"head.weight": saved["embedding.weight"]}, plain.state_dict())
    assert "head.weight" not in saved


def test_accumulated_gradients_are_sharded_after_each_micro_batch():
    def main(_rank):
        accelerator = make(2, gradient_accumulation_steps=2, dynamo_backend="eager")
        module = LanguageModel()
        model, optimizer = accelerator.prepare(module, torch.optim.SGD(module.parameters()))
        with accelerator.accumulate(model):
            accelerator.backward(model(**next(iter(DataLoader(rows(1)))))["loss"])
        assert not accelerator.sync_gradients
        # It raises an error for whole gradients that wait to be reduced.
        assert optimizer.optimizer.clip_grad_norm(1) > 0
        assert list(module.state_dict()) == list(LanguageModel().state_dict())
        assert module._compiled_call_impl is not None

    launch(2, main)


class Scaled(torch.optim.SGD):
    """It keeps one argument as an attribute, and passes the others on."""

    def __init__(self, params, factor=1.0, **options):
        super().__init__(params, **options)
        self._factor = factor

    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = parameter.grad * self._factor
        super().step()


@pytest.mark.parametrize(
    "make_optimizer",
    [
        functools.partial(Scaled, factor=3.0, lr=0.5, momentum=0.9),
        functools.partial(torch.optim.Adagrad, initial_accumulator_value=0.1),
    ],
    ids=["custom", "adagrad"],
)
def test_an_optimizer_keeps_its_arguments_state_hooks_and_scheduler(make_optimizer):
    def main(level):
        accelerator = make(level, gradient_accumulation_steps=MICRO_BATCHES)
        module = LanguageModel()
        optimizer, calls = make_optimizer(module.parameters()), []
        scheduler = warm_up(optimizer)
        module(**next(iter(loader_of(range(1)))))["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
        optimizer.register_step_post_hook(lambda *_: calls.append(1))
        model, optimizer, loader, scheduler = accelerator.prepare(
            module, optimizer, loader_of(range(3)), scheduler
        )
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            train(accelerator, model, [optimizer], loader, scheduler)
        assert not [each for each in warned if "scheduler" in str(each.message)]
        assert calls
        return weights_of(module)

    assert_close(launch(2, lambda _: main(3))[0], alone(lambda: main(None)))


class Forgetful(torch.optim.SGD):
    def __init__(self, params, half_life=1):
        super().__init__(params, momentum=0.5 ** (1 / half_life))


class Coupled(torch.optim.SGD):
    def step(self, closure=None):
        parameters = [p for group in self.param_groups for p in group["params"]]
        nn.utils.clip_grad_norm_(parameters, 1e-3)
        super().step()


def test_what_cannot_work_is_refused_by_name():
    def refused(match):
        return pytest.raises(isograd.UsageError, match=match)

    def main(_rank):
        for level in (4, "3", True):
            with refused("sharding must be 0, 1, 2 or 3"):
                Accelerator(sharding=level)
        assert not dist.is_initialized()
        hook = DistributedDataParallelKwargs(comm_hook=DDPCommunicationHookType.BF16)
        with refused("comm_hook"):
            make(2, kwargs_handlers=[hook])
        assert dist.get_backend() == "isograd"
        with refused("save_on_each_node"):
            make(1, project_config=ProjectConfiguration(save_on_each_node=True))
        with refused("'embedding.weight' is on the meta device"):
            make(1).prepare(model_on("meta"))
        with refused("wrapped already"):
            make(0).prepare(isograd.DistributedDataParallel(LanguageModel()))
        module = LanguageModel()
        with refused("ShardedOptimizer needs sharding=1"):
            make(0).prepare(isograd.ShardedOptimizer(module.parameters(), torch.optim.SGD))

        accelerator = make(3)
        with refused("Forgetful does not keep its argument 'half_life'"):
            accelerator.prepare(Forgetful(module.parameters(), 2))
        coupled = Coupled(module.parameters(), 1)
        torch.optim.lr_scheduler.LambdaLR(coupled, lambda step: step)
        before = copy.deepcopy(coupled.state_dict())
        with refused("Coupled"):
            accelerator.prepare(coupled)
        assert type(coupled) is Coupled
        assert coupled.state_dict() == before

        remedy = isograd.ShardedOptimizer(module.parameters(), Forgetful, half_life=2)
        model, optimizer = accelerator.prepare(module, remedy)
        accelerator.backward(model(**next(iter(DataLoader(rows(1)))))["loss"])
        with refused("clip_grad_value_"):
            accelerator.clip_grad_value_(model.parameters(), 1)
        accelerator.clip_grad_norm_(module.blocks.parameters(), 1e-3)
        part = accelerator.clip_grad_norm_(module.blocks.parameters(), 1e9)
        assert part == pytest.approx(1e-3, rel=1e-3)
        assert accelerator.clip_grad_norm_(module.parameters(), 1e9) > 2 * part
        optimizer.step()
        with refused("sharded already"):
            make(0).prepare(module)

    launch(2, main)
