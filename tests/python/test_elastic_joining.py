"""ElasticTrainer as processes join a running job."""

import gc
import re
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import isograd
from elastic import Job, Model, Program, alone, bits, die, rows, run, wait_until


def train_until_joined(program, folder, size):
    program.train(2)
    (folder / "paused").touch()
    while program.trainer.size < size:
        time.sleep(0.01)
        program.train(program.trainer.steps + 1)
    return finish(program)


def finish(program):
    """All ranks stop after the same step, whenever the last has joined."""
    if not program.losses:
        program.train(program.trainer.steps + 1)
    program.train(program.trainer.steps + 2)
    return program.trainer.steps, program.result()


@pytest.mark.parametrize(("level", "place"), [(0, {}), (2, {"RANK": "0"}), (3, {"RANK": "1"})])
def test_a_process_that_starts_the_same_program_joins(tmp_path, capfd, level, place):
    def joiner():
        program = Program(level)
        assert program.trainer.steps == program.scheduler.last_epoch >= 2
        # The others have passed these lines long ago.
        assert isograd.load(tmp_path / "first", program.trainer) == "extra"
        isograd.save(tmp_path / "never", program.trainer)
        assert not isograd.should_stop()
        return finish(program)

    def founder(rank):
        program = Program(level)
        isograd.save(tmp_path / "first", program.trainer, extra="extra")
        return train_until_joined(program, tmp_path, 3)

    with Job(tmp_path) as job:
        pids = job.found(2, founder)
        wait_until((tmp_path / "paused").exists)
        pids.append(job.start(joiner, **place | ({"WORLD_SIZE": "2"} if place else {})))
        outcomes = job.outcomes(pids)
    steps = outcomes[0][0]
    assert outcomes == [(steps, alone(tmp_path, steps))] * 3
    assert not (tmp_path / "never").exists()
    assert "joined as rank 2. 3 ranks go on" in capfd.readouterr().err


def test_a_process_that_does_not_fit_is_refused_and_the_job_goes_on(tmp_path):
    def founder(rank):
        program = Program(2)
        done = torch.zeros(())
        while not done:
            program.train(program.trainer.steps + 1, after_step=(tmp_path / "running").touch)
            time.sleep(0.02)
            if program.trainer.size == 2:
                dist.all_reduce(done.fill_((tmp_path / "done").exists()))
        return program.trainer.steps, program.result()

    def edit():
        program = Program(2)
        program.model.head.weight.data += 1
        program.train(1000)

    def barrier():
        Program(2)
        dist.barrier()

    secret = "the secret of this job"
    with Job(tmp_path, ISOGRAD_SECRET=secret) as job:
        pids = job.found(2, founder)
        wait_until((tmp_path / "running").exists)
        for function, environment, message in (
            (lambda: Program(1), {}, "has a sharding of 2, this process has a sharding of 1"),
            (lambda: Program(2, lr=0.5), {}, "lr=0.5"),
            (lambda: Program(2), {"ISOGRAD_EXACT": "1"}, "ISOGRAD_EXACT=1"),
            (lambda: Program(2), {"ISOGRAD_SECRET": secret.upper()}, "could not prove"),
            (lambda: Program(2), {"ISOGRAD_SECRET": ""}, "could not prove"),
            (edit, {}, "has changed the weights"),
            (barrier, {}, "calls"),
        ):
            assert message in job.outcome(job.start(function, **environment)).message
        (tmp_path / "done").touch()
        outcomes = job.outcomes(pids)
    assert outcomes == [(outcomes[0][0], alone(tmp_path, outcomes[0][0]))] * 2


@pytest.mark.parametrize("transport", ["auto", "gloo"])
def test_recoveries_leak_nothing(tmp_path, transport):
    def usage():
        gc.collect()
        maps = len(re.findall("memfd:|SYSV", Path("/proc/self/maps").read_text()))
        return [*(len(list(Path("/proc/self", name).iterdir())) for name in ("fd", "task")), maps]

    def founder(rank):
        program, first = Program(3), None
        for turn in range(8):
            (tmp_path / f"turn-{turn}").touch()
            for size in (3, 2):
                while program.trainer.size != size:
                    program.train(program.trainer.steps + 1)
            # The links to a lost process close a moment later.
            if turn == 1:
                time.sleep(1)
                first = usage()
        wait_until(lambda: all(now <= then for now, then in zip(usage(), first, strict=True)), 20)
        program.train(program.trainer.steps + 1)
        return True

    def visitor():
        program = Program(3)
        program.train(program.trainer.steps + 2)
        die()

    with Job(tmp_path, ISOGRAD_TRANSPORT=transport, ISOGRAD_PEER_TIMEOUT="4") as job:
        pids = job.found(2, founder)
        for turn in range(8):
            wait_until((tmp_path / f"turn-{turn}").exists)
            assert job.outcome(job.start(visitor)) is None
        assert job.outcomes(pids) == [True] * 2


def test_a_joiner_gets_the_modes_and_does_not_repeat_the_top_of_the_loop(tmp_path):
    def train(is_done):
        model = Model()
        average = torch.optim.swa_utils.AveragedModel(model.head)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        trainer = isograd.ElasticTrainer(model, optimizer, 2, state={"average": average})
        model.train()
        sizes = []
        while not is_done(trainer.steps, sizes):
            average.update_parameters(model.head)
            if trainer.steps == 1:
                model.dropout.eval()
            trainer.step(lambda step, index: model(rows(step, index)).square().mean())
            sizes.append(trainer.size)
            (tmp_path / f"step-{trainer.steps}").touch()
        return trainer.steps, bits(model.state_dict() | average.state_dict())

    def until_joined(rank=None):
        return train(lambda steps, sizes: sizes.count(2) == 2)

    with Job(tmp_path) as job:
        pids = job.found(1, until_joined)
        wait_until((tmp_path / "step-2").exists)
        outcomes = job.outcomes([*pids, job.start(until_joined)])
    total = outcomes[0][0]
    assert outcomes == run(tmp_path, 1, lambda rank: train(lambda steps, _: steps == total)) * 2
