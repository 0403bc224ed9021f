"""DistributedSampler's position in an epoch."""

import itertools

import pytest
from torch.utils.data import DataLoader

import isograd
from ranks import run_ranks

SIZE = 47


def make_sampler(state=None, size=SIZE, **options):
    sampler = isograd.DistributedSampler(range(size), **{"seed": -5} | options)
    if state is not None:
        sampler.load_state_dict(state)
    return sampler


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("legs", [[(3, 2), (2, 1), (4, 9)], [(2, 0), (1, 1), (3, 3), (2, 9)]])
def test_an_epoch_in_legs_on_different_ranks_has_the_batches_of_one_process(legs, workers):
    """A leg is a number of ranks, and the most steps that they take, each on 12 samples."""

    def leg(state, ranks, steps):
        sampler = make_sampler(state)
        assert sampler.epoch == (4 if state else 0)
        sampler.set_epoch(4)
        loader = DataLoader(range(SIZE), 12 // ranks, sampler=sampler, num_workers=workers)
        left = len(loader)
        batches = [batch.tolist() for batch in itertools.islice(iter(loader), steps)]
        assert len(batches) == min(steps, left)
        return batches, sampler.state_dict(len(batches) * 12 // ranks if workers else None)

    state, seen = None, []
    for ranks, steps in legs:
        results = run_ranks(ranks, lambda _: leg(state, ranks, steps))  # noqa: B023
        state = results[0][1]
        assert [each for _, each in results] == [state] * ranks
        by_step = itertools.zip_longest(*(batches for batches, _ in results), fillvalue=[])
        seen += [sorted(itertools.chain(*batches)) for batches in by_step]

    def alone(_rank):
        sampler = make_sampler()
        sampler.set_epoch(4)
        return [sorted(batch.tolist()) for batch in DataLoader(range(SIZE), 12, sampler=sampler)]

    assert seen == run_ranks(1, alone)[0]
    assert state["position"] == SIZE


def test_a_loader_with_workers_needs_the_count():
    def rank_main(_rank):
        sampler = make_sampler()
        loader = DataLoader(range(SIZE), 2, sampler=sampler, num_workers=1, persistent_workers=True)
        for epoch in range(2):
            sampler.set_epoch(epoch)
            assert sampler.state_dict()["position"] == 0
            next(iter(loader))
            with pytest.raises(isograd.UsageError, match="consumed=batches"):
                sampler.state_dict()
            assert sampler.state_dict(consumed=2)["position"] == 2

    run_ranks(1, rank_main)


def test_a_loaded_position_holds_for_one_pass_of_its_epoch():
    def rank_main(_rank):
        whole = list(make_sampler())
        state = make_sampler().state_dict(40)
        sampler = make_sampler(state)
        next(iter(sampler))  # Frameworks look at a first batch.
        assert (len(sampler), list(sampler)) == (7, whole[40:])
        assert (len(sampler), list(sampler)) == (7, whole)
        sampler = make_sampler(state)
        sampler.set_epoch(0)
        loader = DataLoader(range(SIZE), 4, sampler=sampler, num_workers=1)
        next(iter(loader))  # Its worker draws all that is left.
        assert [(len(batch), len(loader)) for batch in loader] == [(4, 2), (3, 2)]
        sampler.set_epoch(1)
        assert len(list(sampler)) == SIZE

    run_ranks(1, rank_main)


def test_a_position_in_another_order_is_refused():
    def rank_main(_rank):
        start, middle, end = (make_sampler().state_dict(count) for count in (0, 3, 10**30))
        for name, other in [("size", 48), ("seed", 1), ("shuffle", False)]:
            with pytest.raises(isograd.UsageError, match=f"{name} of .* within an epoch"):
                make_sampler(middle, **{name: other})
            fresh = make_sampler(**{name: other})
            fresh.set_epoch(middle["epoch"] + 1)
            assert len(list(fresh)) == (other if name == "size" else SIZE)
            assert [len(make_sampler(each, **{name: other})) > 0 for each in (start, end)] == [1, 0]
        for state in [{"epoch": 1}, [], middle | {"position": -1}, middle | {"epoch": "1"}]:
            with pytest.raises(isograd.UsageError, match="got a state"):
                make_sampler(state)
        for count in (-1, 1.5):
            with pytest.raises(isograd.UsageError, match="consumed"):
                make_sampler().state_dict(count)

    run_ranks(1, rank_main)
