"""Trains a plan's model and optimizer under an ElasticTrainer, with a random loss of a rank.

The result must have the bits of the same program in one process.
"""

import functools
import warnings
from dataclasses import dataclass

import torch

import isograd
from combinations import models
from combinations.drawing import Dice
from combinations.plan import Batch
from elastic import bits, die, run

_STEPS = 5


@dataclass
class Layout:
    ranks: int = 1
    level: int = 0
    transport: str = "auto"
    victim: int | None = None
    # In which of the victim's forward passes it dies. It dies at the end if it has fewer.
    fatal_pass: int = 0


def check_plan(plan, folder):
    dice = Dice(f"{plan.seed} elastic")
    ranks = dice.randint(2, 5)
    is_custom = models.optimizer_class(plan) is models.Counting
    layout = Layout(
        ranks,
        0 if is_custom else dice.choice([0, 1, 2, 3, 3]),
        dice.choice(["auto", "auto", "gloo"]),
        dice.randrange(ranks),
        dice.randrange(_STEPS),
    )
    train = functools.partial(_train, plan, folder, dice.randint(1, 6), dice.chance(0.5))
    (expected,) = run(folder, 1, functools.partial(train, Layout()))
    assert isinstance(expected, tuple), expected
    outcomes = run(
        folder, ranks, functools.partial(train, layout), ISOGRAD_TRANSPORT=layout.transport
    )
    del outcomes[layout.victim]
    assert outcomes == [expected] * (ranks - 1), f"Seed {plan.seed}: {layout}, {plan}"


def _train(plan, folder, microbatches, clips, layout, rank):
    warnings.simplefilter("ignore")
    plan.edits_itself = False  # The trainer refuses that.
    model = models.build(plan)
    named = dict(model.named_parameters())
    groups = [group for group in models.parameter_groups(plan, named) if group["params"]]
    optimizer = models.optimizer_class(plan)(groups, **plan.options)
    trainer = isograd.ElasticTrainer(model, optimizer, microbatches, sharding=layout.level)
    steps = [step for _, step in plan.steps()]
    passes, losses = 0, []

    def loss_of(number, index):
        nonlocal passes
        inputs, targets = models.tensors_of(plan, Batch(10 * number + index, 2 + index % 3))
        with torch.autocast("cpu", torch.bfloat16, plan.autocast, cache_enabled=False):
            loss = models.summed_loss(model(inputs), targets)
        if rank == layout.victim and passes == layout.fatal_pass:
            die()
        passes += 1
        count = models.count_tokens(targets)
        return (loss / count, count) if steps[number % len(steps)].count_samples else loss

    while trainer.steps < _STEPS:
        models.freeze(named, steps[trainer.steps % len(steps)])
        losses.append(trainer.step(loss_of, max_norm=1.0 if clips else None).item())
        models.decay_learning_rates(optimizer)
        # An edit between steps, which a recovery must neither lose nor repeat.
        model.load_state_dict({name: each * 0.99 for name, each in model.state_dict().items()})
        if trainer.steps == 2:
            isograd.save(folder / "saved", trainer)
            isograd.load(folder / "saved", trainer)
    if rank == layout.victim:
        die()
    return losses, bits(model.state_dict())
