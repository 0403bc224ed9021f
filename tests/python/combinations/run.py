"""Runs a plan. Every process is a fork of the test's, so none has to import torch."""

import faulthandler
import functools
import gc
import sys
import tempfile
import warnings
from pathlib import Path

import pytest
import torch.distributed as dist

import isograd
from combinations import layouts, overlap
from combinations.features import features_of
from combinations.reference import DifferenceError, Reference
from combinations.training import make_trainer
from ranks import run_ranks

_TIMEOUT_SECONDS = 60

ABORT = "aborted step"
PIPELINE_ABORT = "aborted pipeline call"
SPLIT_ABORT = "step aborted by one tensor rank"
BITWISE = "gradients compared bit for bit"
# What a plan makes possible, but only a run can show.
EVENTS = {ABORT, PIPELINE_ABORT, SPLIT_ABORT, BITWISE, *overlap.EVIDENCE}


class SeedError(AssertionError):
    """A rank has failed, or differs from one process."""


def run_plan(plan):
    """Returns those of `EVENTS` that happened, or raises a `SeedError`."""
    events, records = set(), []
    with tempfile.TemporaryDirectory() as folder:
        for phase in plan.phases:
            trace = Path(folder, f"trace-{phase.index}.json")
            train = functools.partial(_train, plan, phase, Path(folder))
            size = phase.size + phase.subgroup
            results = _in_processes(plan, phase, size, train, _settings(phase, trace))
            in_grid = [results[rank] for rank in layouts.grid_of(phase).flatten()]
            by_rank, intervals = zip(*in_grid, strict=True)
            records += zip(*by_rank, strict=True)
            # After an exception torch keeps a DTensor's collective, and the trace never ends.
            if phase.overlap is not None and not phase.dtensors:
                events |= overlap.evidence_in(trace, phase, intervals)
    # On a host with a GPU, a process that has run backward can no longer fork ranks that do.
    (compared,) = _in_processes(plan, None, 1, lambda _: _compare(plan, records), {})
    return events | compared


def _in_processes(plan, phase, size, function, settings):
    try:
        return run_ranks(
            size, function, backend=None, environment=settings, deadline=_TIMEOUT_SECONDS + 20
        )
    except pytest.fail.Exception as failure:
        lines = [f"Seed {plan.seed} fails. Repeat it with --seeds {plan.seed}.", str(failure)]
        lines += [f"Features: {', '.join(sorted(features_of(plan)))}", repr(plan)]
        lines += map(repr, [phase, *phase.steps] if phase else [])
        raise SeedError("\n".join(lines)) from None


def _settings(phase, trace):
    settings = {
        "ISOGRAD_TIMEOUT": _TIMEOUT_SECONDS,
        "ISOGRAD_TRANSPORT": phase.transport,
        "ISOGRAD_EXACT": int(phase.exact),
        "ISOGRAD_CHUNK_BYTES": phase.chunk_bytes,
        "ISOGRAD_POOL": int(phase.pool),
        "ISOGRAD_TRACE": None if phase.overlap is None else trace,
    }
    return {name: str(value) for name, value in settings.items() if value is not None}


def _train(plan, phase, folder, rank):
    warnings.simplefilter("ignore")
    faulthandler.dump_traceback_later(_TIMEOUT_SECONDS + 10, file=sys.__stderr__)
    overlap.force(phase.overlap)
    address, size = f"file://{folder}/store-{phase.index}", phase.size + phase.subgroup
    if phase.torch_backend:
        dist.init_process_group("gloo", address, rank=rank, world_size=size)
    else:
        isograd.init(address, rank=rank, world_size=size)
    groups = layouts.make_groups(phase)
    result = None
    if rank >= phase.subgroup:
        trainer = make_trainer(plan, phase, groups, folder / "checkpoint")
        result = trainer.run(), trainer.intervals
        del trainer
    if not phase.ends_in_failure:
        dist.barrier()
    # The trace is complete once nothing of the job is left.
    del groups
    dist.destroy_process_group()
    gc.collect()
    return result


def _compare(plan, records_by_step):
    warnings.simplefilter("ignore")
    reference, events = Reference(plan), set()
    for (phase, step), records in zip(plan.steps(), records_by_step, strict=True):
        try:
            if reference.step(phase, step, records):
                events.add(BITWISE)
        except DifferenceError as error:
            raise DifferenceError(f"{error}\n{phase}\n{step}") from None
        if records[0].aborts:
            events.add(PIPELINE_ABORT if phase.pipeline else ABORT)
            if phase.styles and not phase.dtensors:
                events.add(SPLIT_ABORT)
    return events
