"""should_stop, alone, under `isograd run` and under Slurm."""

import contextlib
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import resumable
import torch
from torch.distributed.algorithms.join import Join
from torch.utils.data import DataLoader

import isograd
from ranks import run_ranks
from sharded import ShardedTwins, every_level, loss_of
from slurm import start_slurm


def wait_for(condition):
    end = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.05)


def test_the_programs_own_handler_still_runs_and_a_forked_child_still_ends():
    def rank_main(rank):
        heard = []
        signal.signal(signal.SIGUSR1, lambda number, _: heard.append(number))
        assert not isograd.should_stop()
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[300])
        child.start()
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM
        assert not isograd.should_stop()
        if rank == 1:
            signal.raise_signal(signal.SIGUSR1)
        assert isograd.should_stop() is True
        return heard

    assert run_ranks(2, rank_main) == [[], [signal.SIGUSR1]]


@every_level
def test_under_join_it_is_true_only_when_all_ranks_can_save(level):
    def rank_main(rank):
        twins, answers = ShardedTwins(level), []
        with Join([twins.model, twins.optimizer]):
            for ask in (isograd.should_stop, isograd.step_metrics):
                with pytest.raises(isograd.UsageError, match="right after a step"):
                    ask()
            for step in range(rank + 1):
                loss_of(twins.model, rank).backward()
                twins.optimizer.step()
                if step == 1:
                    signal.raise_signal(signal.SIGTERM)
                answers.append(isograd.should_stop())
        return answers, isograd.should_stop(), isograd.step_metrics()["steps"]

    assert run_ranks(3, rank_main) == [([False] * steps, True, 2) for steps in (1, 2, 3)]


SLOW_SAVER = """
import pathlib, time, torch, isograd
rank = isograd.init().rank()
isograd.should_stop()
batches = iter(torch.utils.data.DataLoader(range(10**6), num_workers=1))
pathlib.Path(f"up{rank}").touch()
while not isograd.should_stop():
    time.sleep(0.01)
time.sleep(4)
for _ in range(10):
    next(batches)
print("saved")
"""


@contextlib.contextmanager
def launched(folder, *options):
    """Two ranks of `SLOW_SAVER`, each under a wrapper script."""
    wrapper = ["sh", "-c", '"$0" -c "$1"; echo wrapper got $?', sys.executable, SLOW_SAVER]
    with subprocess.Popen(
        ["isograd", "run", "-n", "2", *options, *wrapper],
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as launcher:
        try:
            wait_for(lambda: len(list(folder.glob("up*"))) == 2)
            yield launcher
        finally:
            launcher.kill()


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGTERM, -signal.SIGTERM), (signal.SIGUSR1, 0)]
)
def test_the_launcher_gives_time_to_save_and_spares_wrappers_and_workers(tmp_path, number, status):
    with launched(tmp_path) as launcher:
        launcher.send_signal(number)
        said = launcher.communicate(timeout=100)[0]
    assert launcher.returncode == status
    expected = [f"[{rank}] {line}" for rank in (0, 1) for line in ("saved", "wrapper got 0")]
    assert sorted(said.splitlines()) == expected


def test_grace_limits_that_time(tmp_path):
    with launched(tmp_path, "--grace", "0.5") as launcher:
        launcher.terminate()
        said = launcher.communicate(timeout=100)[0]
    assert "sending SIGKILL to ranks 0 and 1" in said
    assert "saved" not in said


def uninterrupted(epochs):
    """The example's weights, from one process of plain torch."""
    dataset, model = resumable.make_dataset(), resumable.make_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    sampler = isograd.DistributedSampler(dataset)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for x, y in DataLoader(dataset, resumable.BATCH, sampler=sampler):
            optimizer.zero_grad()
            (model(x) - y).square().mean().backward()
            optimizer.step()
    return model.state_dict()


def test_the_manuals_slurm_job_is_warned_and_resumes_on_other_ranks(nodes):
    manual = (Path(__file__).parents[2] / "docs/long-runs.md").read_text()
    (nodes.folder / "train.sbatch").write_text(re.search(r"(?s)```sh\n(#!.*?)```", manual)[1])
    shutil.copy(resumable.__file__, nodes.folder)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = start_slurm(nodes) | {"PATH": path, "OMP_NUM_THREADS": "1"}
    manager = isograd.CheckpointManager(nodes.folder / "checkpoints")

    def slurm(command):
        return nodes.run(0, command.split(), **variables)

    job = slurm("sbatch --parsable -N2 -n3 --output=first train.sbatch --epochs 1000000").strip()
    wait_for(lambda: list(nodes.folder.glob("checkpoints/step-*")))
    # What --signal sends when the time limit is near.
    slurm(f"scancel --signal=USR1 {job}")
    wait_for(lambda: not slurm("squeue --noheader"))
    assert "ExitCode=0:0" in slurm(f"scontrol show job {job}")
    saved = isograd.load(manager.latest())
    assert f"Stopped after step {saved['step']}." in (nodes.folder / "first").read_text()

    epochs = saved["sampler"]["epoch"] + 2
    slurm(f"sbatch --wait -N2 -n2 --output=second train.sbatch --epochs {epochs}")
    assert f"Resuming after step {saved['step']}." in (nodes.folder / "second").read_text()
    model = resumable.make_model()
    assert isograd.load(manager.latest(), model)["step"] == 84 * epochs
    (expected,) = run_ranks(1, lambda _: uninterrupted(epochs))
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=2e-5)
