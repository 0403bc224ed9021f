"""Random models under random combinations of features. See combinations/__init__.py.

pytest tests/python/test_combinations.py --seeds 0:300
"""

import functools

import pytest
import torch

from combinations import elastic_run, features, models, overlap, run, training
from combinations.drawing import draw_plan
from combinations.plan import Batch, Phase, Plan, Step

# Together they have every feature.
DEFAULT_SEEDS = [7, 67, 71, 81, 85, 98, 108, 130, 132, 136, 184, 191, 260, 284, 293]


def pytest_generate_tests(metafunc):
    if "plan" in metafunc.fixturenames:
        seeds = metafunc.config.getoption("seeds") or DEFAULT_SEEDS
        metafunc.parametrize("plan", [*map(draw_plan, seeds)], ids=[*map(str, seeds)])


@pytest.fixture(scope="module")
def events_of():
    """Runs a seed, unless an earlier test has."""
    return functools.cache(lambda seed: run.run_plan(draw_plan(seed)))


def test_the_ranks_follow_one_process(plan, events_of):
    events_of(plan.seed)


def test_an_elastic_trainer_gives_the_same_bits_when_it_loses_a_rank(plan, tmp_path):
    elastic_run.check_plan(plan, tmp_path)


def test_the_default_seeds_draw_every_feature():
    drawn = set().union(*(features.features_of(draw_plan(s)) for s in DEFAULT_SEEDS))
    assert drawn == features.FEATURES


def test_the_default_seeds_really_overlap_abort_and_compare_bits(events_of):
    assert set().union(*map(events_of, DEFAULT_SEEDS)) == run.EVENTS


def small_plan(overlaps):
    """Three steps in small buckets on two ranks: plain, at level 3, and as a pipeline."""
    plan = Plan(seed=-1, width=4, words=7, dtype=torch.float64, options={"lr": 0.05})
    plan.layers = [("linear", None)] * 4
    plan.groups = dict.fromkeys(dict(models.build(plan).named_parameters()), 0)
    pipeline = {"stages": 1, "microbatches": 2, "reduction": "sum"}
    for index, layout in enumerate(
        [{"level": 0}, {"level": 3}, {"level": 0, "pipeline": pipeline}]
    ):
        phase = Phase(index, ranks=2, overlap=overlaps, bucket_cap_mb=1e-5, **layout)
        for number in range(3 * index, 3 * index + 3):
            batches = [[Batch(seed=2 * number + rank, rows=4)] for rank in range(2)]
            phase.steps.append(Step(number, frozen=set(), batches=batches))
        plan.phases.append(phase)
    return plan


@pytest.mark.parametrize(("overlaps", "evidence"), [(True, overlap.EVIDENCE), (False, set())])
def test_the_trace_shows_overlap_only_when_it_is_on(overlaps, evidence):
    assert run.run_plan(small_plan(overlaps)) & overlap.EVIDENCE == evidence


@pytest.mark.parametrize(("phase", "culprit"), [(0, "The gradient of"), (1, "The weight")])
def test_a_slightly_wrong_rank_is_reported_with_its_seed(monkeypatch, phase, culprit):
    forward_backward = training.DataParallelTrainer.forward_backward

    def skewed(trainer, step, inputs, targets):
        labels, weights = targets
        factor = 1.001 if (trainer.phase.index, trainer.replica) == (phase, 1) else 1
        forward_backward(trainer, step, inputs, (labels, weights * factor))

    monkeypatch.setattr(training.DataParallelTrainer, "forward_backward", skewed)
    plan = small_plan(overlaps=False)
    del plan.phases[phase + 1 :]
    with pytest.raises(run.SeedError, match=rf"(?s)Seed -1 .*{culprit} \S+ is off.*small buckets"):
        run.run_plan(plan)


def test_rare_cases_at_level_3_follow_one_process():
    """An empty counted pass before another, and a frozen, cast unit inside a checkpoint."""
    plan = Plan(seed=-1, width=4, words=7, dtype=torch.float64, options={"lr": 0.05})
    plan.layers = [("odd shapes", "plain")]
    plan.groups = dict.fromkeys(dict(models.build(plan).named_parameters()), 0)
    batches = [[Batch(rank, rows) for rows in (0, 3)] for rank in range(2)]
    step = Step(0, frozen={"1.body.scalar"}, count_samples=True, batches=batches)
    plan.phases = [Phase(0, ranks=2, level=3, param_dtype=torch.float32, steps=[step])]
    run.run_plan(plan)
